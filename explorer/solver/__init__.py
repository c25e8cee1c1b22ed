"""The search: folding, grouping, the MILP and the recipes."""
