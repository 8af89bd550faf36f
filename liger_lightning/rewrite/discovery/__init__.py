"""Find a model's backbone and layers, and learn how each can run on real tokens."""
