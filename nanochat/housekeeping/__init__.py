"""What a store holds, and the deleting of it."""
