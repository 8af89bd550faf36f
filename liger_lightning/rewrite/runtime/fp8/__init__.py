"""For `fp8=True`, this package chooses the projections, keeps their cast weights, and writes the report."""
