"""This package finds a model's backbone and layers, and learns how each can run on real tokens."""
