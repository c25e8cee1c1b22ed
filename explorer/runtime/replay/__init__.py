"""`run_on_gpus`: running a plan by itself, and measuring it."""
