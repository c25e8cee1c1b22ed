"""Recipes: pricing and searching what stock PyTorch can run, and writing its source."""
