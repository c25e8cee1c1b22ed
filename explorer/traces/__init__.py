"""Timelines: predicted, replayed, or read from a profiler trace; and one beside another."""
