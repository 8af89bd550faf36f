"""This package trains on replies that the model samples itself, by the rewards that functions give them."""
