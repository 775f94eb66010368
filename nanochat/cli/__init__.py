"""The commands, and the wiring that they share: the only place where the parts meet."""
