"""Hopper's attention kernels share these functions, which find a program's tokens and move their tiles."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..._compat.gluon import sync_warps

ROWS = gl.constexpr(64)  # A warp group multiplies this many rows at a time.
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
_FAR = gl.constexpr(2**30)
_SWIZZLED_BY_SEGMENT = gl.NVMMASharedLayout(128, 16, 4)


def by_segment(x: Tensor, rows: int) -> TensorDescriptor:
    """Describes (tokens, heads, size) to the copy engine, so that `fetch` reads zeros past a segment's end.

    The engine checks each index against its own bound. So the third counts a segment's rows up to `_FAR`,
    the second moves on to the segment's end, and the first takes `_FAR` rows off again, modulo 2**64 bytes.
    """
    (tokens, heads, size), far = x.shape, _FAR.value
    if x.stride()[1:] != (size, 1) or x.stride(0) % 8 or x.data_ptr() % 16:
        x = x.new_empty(x.shape).copy_(x)
    row = x.stride(0)
    shape, strides = [far + 1, tokens + 1, far, heads * size], [2**34 - row, row, row, 1]
    return TensorDescriptor(x, shape, strides, [1, 1, rows, size], _SWIZZLED_BY_SEGMENT)


@gluon.jit
def fetch(
    source: tma.tensor_descriptor,
    segment: gl.tuple,
    first: gl.tensor,
    head: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    """Starts to copy one head's rows from `first` on. `segment` is a start and a length."""
    start, length = segment
    index = [_FAR, start + length, _FAR - length + first, head * target.shape[1]]
    tma.async_copy_global_to_shared(source, index, barrier, target)


@gluon.jit
def find_block(cu_seqlens: gl.tensor, segments: gl.tensor, slot: gl.tensor, OWN: gl.constexpr) -> gl.tuple:
    """Does what `attention_tiles.find_block` does, by bisection, since one warp alone may need it."""
    low, high = segments * 0, segments
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = gl.load(cu_seqlens + middle) // OWN + middle <= slot
        low, high = gl.where(is_reached, middle, low), gl.where(is_reached, high, middle)
    start = gl.load(cu_seqlens + low)
    return low, start, gl.load(cu_seqlens + low + 1) - start, (slot - start // OWN - low) * OWN


@gluon.constexpr_function
def product_layout(rows: int, columns: int, warps: int) -> gl.NVMMADistributedLayout:
    """Returns the layout of a product. Each warp has 16 rows, and any further warps split the columns."""
    across = warps * 16 // rows
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, across], [16, columns // across, 16])


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def release(barrier: gl.shared_memory_descriptor) -> None:
    """Arrives once for the whole warp group, when all its warps have come this far."""
    sync_warps()
    mbarrier.arrive(barrier)


@gluon.jit
def causal(dots: gl.tensor, lead: gl.tensor, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """Hides each key from the queries before it. The first row's token is `lead` after the first column's."""
    rows = gl.arange(0, dots.shape[0], gl.SliceLayout(1, dots.type.layout))[:, None]
    columns = gl.arange(0, dots.shape[1], gl.SliceLayout(0, dots.type.layout))[None, :]
    # Only two bits of a column differ between threads. The rest is a constant, which needs no register.
    own, fixed = rows + lead - (columns & 6), columns & ~6
    return gl.where(own <= fixed if TRANSPOSED else own >= fixed, dots, -float("inf"))


@gluon.jit
def as_operand(x: gl.tensor, dtype: gl.constexpr, PRODUCT: gl.constexpr) -> gl.tensor:
    """Rounds a product to be the left side of another, in the registers where it lies."""
    return gl.convert_layout(x.to(dtype), gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def store_rows(base: gl.tensor, x: gl.tensor, count: gl.tensor, ROW: gl.constexpr) -> None:
    """Stores the first `count` rows of a product, 16 bytes at a time if each warp has whole rows."""
    x = x.to(base.dtype.element_ty)
    if x.type.layout.warps_per_cta[1] == 1:
        x = gl.convert_layout(x, gl.DotOperandLayout(0, x.type.layout, 8))
    rows = gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
    dims = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    gl.store(base + (rows * ROW + dims), x, rows < count)
