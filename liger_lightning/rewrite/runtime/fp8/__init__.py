"""`fp8=True`: which projections multiply in FP8, which keep their cast weights, and what is reported."""
