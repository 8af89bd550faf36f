"""Plan each batch, and run it."""
