"""Private: Triton kernels and their launchers, one op a file."""
