"""Training with a plan, in the user's own loop."""
