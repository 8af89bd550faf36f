"""This private package runs a decoder layer as one autograd function, with explicit backward steps."""
