"""Running one node on a rank's local tensors."""
