"""This package reads and writes a run's folder and checkpoints."""
