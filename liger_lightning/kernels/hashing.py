"""This function hashes a tile: it sums each value's bits times an odd number from its place, modulo 2**64."""

import triton
import triton.language as tl


@triton.jit
def _odd_hash(n: tl.tensor) -> tl.tensor:
    h = (n.to(tl.uint32) + 1) * 0x2C1B3C6D
    h = (h ^ h >> 15) * 0x297A2D39
    return (h ^ h >> 15 | 1).to(tl.uint64)


@triton.jit
def hash_of(x: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Takes fp32 values. No row may have a column's number. A change of one value always changes the hash."""
    words = x.to(tl.uint32, bitcast=True).to(tl.uint64)
    sums = tl.sum(words * _odd_hash(row), 0)[None, :]
    return tl.sum(sums * _odd_hash(column)).to(tl.int64)
