"""Executing a program. It needs only torch."""
