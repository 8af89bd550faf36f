"""This package builds, adapts and shards the model that a recipe names."""
