"""Python source that runs a recipe with only torch."""
