"""This package replays a backbone's layers as CUDA graphs, where the host is the limit."""
