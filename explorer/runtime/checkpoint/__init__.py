"""Reading a rank's part of saved weights."""
