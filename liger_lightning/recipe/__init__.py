"""This private package runs YAML recipes. Its public surface is the command line and docs/recipes.md."""
