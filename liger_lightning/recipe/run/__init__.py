"""This package holds the training loop's parts, and the two trainers that drive them."""
