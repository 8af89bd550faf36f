"""Mixers that have a short convolution, a recurrence and a gated norm share this package."""
