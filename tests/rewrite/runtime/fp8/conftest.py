from tests.block.fp8.fixtures import any_size, exact_sums  # noqa: F401
