"""The fused head and loss."""
