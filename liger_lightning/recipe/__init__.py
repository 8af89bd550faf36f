"""Private: YAML recipes. The public surface is the command line and the keys in docs/recipes.md."""
