"""This package runs Mamba-2 on our kernels."""
