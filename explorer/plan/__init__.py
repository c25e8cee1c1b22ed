"""`Plan`, its tables and its file format."""
