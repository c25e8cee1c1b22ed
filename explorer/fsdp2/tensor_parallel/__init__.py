"""Which of a model's modules `parallelize_module` can split, and what it then does."""
