"""This package runs the gated delta rule on our kernels."""
