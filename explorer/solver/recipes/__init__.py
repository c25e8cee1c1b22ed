"""From a `Recipe` to the strategies that stock PyTorch would run it with."""

from explorer.plan.recipe import RECIPES

__all__ = ["RECIPES"]
