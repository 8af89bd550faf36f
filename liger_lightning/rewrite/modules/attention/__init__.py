"""This package runs attention on our kernels."""
