"""A recipe's `objective`: its settings, its data, the models beside the trained one, and its loss."""
