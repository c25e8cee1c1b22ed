"""`solve`, the sweeps that repeat it, and `explain`."""
