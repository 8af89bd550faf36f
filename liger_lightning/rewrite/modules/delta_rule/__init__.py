"""The gated delta rule, on our kernels."""
