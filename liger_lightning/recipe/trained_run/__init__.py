"""Puts a trained model to use: the `eval` and `chat` commands."""
