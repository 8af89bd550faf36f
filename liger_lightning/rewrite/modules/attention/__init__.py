"""Attention, on our kernels."""
