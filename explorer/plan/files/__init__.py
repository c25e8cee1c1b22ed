"""The plan file: its schema, its migrations and its checks."""
