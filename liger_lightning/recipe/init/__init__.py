"""Implements `liger-lightning init`, which writes a first recipe for a model and its data."""
