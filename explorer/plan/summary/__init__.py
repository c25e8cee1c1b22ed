"""A plan in words, figures and frames."""
