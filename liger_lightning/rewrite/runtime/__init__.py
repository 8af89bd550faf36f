"""This package plans each batch, and runs it."""
