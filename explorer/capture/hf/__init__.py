"""A transformers model's graph, from its config."""
