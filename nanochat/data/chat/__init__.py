"""From the files that people have, or the public sets, to conversations and their rows."""
