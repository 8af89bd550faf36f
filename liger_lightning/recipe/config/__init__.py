"""This package reads a recipe's YAML, and holds its schema and the rules between its keys."""
