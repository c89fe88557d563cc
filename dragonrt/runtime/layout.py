"""What an array is, without its address."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

from dragonrt.runtime.dtypes import FLOAT32, FLOAT64, DType

Array: TypeAlias = Any  # NumPy, CuPy, or another library's CUDA array
Shape: TypeAlias = tuple[int, ...]

ALIGNMENT = 16  # the most that any kernel asks of an argument's address
_MAX_TMA_STRIDE = 2**34  # the hardware takes 2**40, but chunk_mma reaches 64 rows before an array

# Planning a call makes hundreds of views, and this takes half the time of calling the class.
_new = tuple.__new__


class Scalar(NamedTuple):
    """A number that the call passes as `name`. Its value may change without a new plan."""

    name: str


class Layout(NamedTuple):
    """Elements that start `offset` bytes after the address of the call's array `name`."""

    name: str
    offset: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    misalignment: int = 0  # the first element's address modulo ALIGNMENT
    on_host: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> list[int]:
        """The strides that lead to another element."""
        return [stride for stride, n in zip(self.strides, self.shape, strict=False) if n > 1]

    @property
    def extent(self) -> tuple[int, int]:
        """The range of its bytes, counted from the first element."""
        low, high = 0, self.dtype.itemsize
        for n, stride in zip(self.shape, self.strides, strict=False):
            if stride < 0:
                low += (n - 1) * stride
            else:
                high += (n - 1) * stride
        return low, high

    @property
    def tileable(self) -> bool:
        """Whether TMA can address it: dense rows that start at multiples of 16 bytes."""
        _, _, shape, strides, dtype, misalignment, _ = self
        if 0 in shape:
            return True
        if misalignment or (strides[-1] != dtype.itemsize and shape[-1] != 1):
            return False
        for n, stride in zip(shape[:-1], strides, strict=False):
            if n > 1 and (stride % ALIGNMENT or not 0 < stride < _MAX_TMA_STRIDE):
                return False
        return True

    @property
    def holds_quads(self) -> bool:
        """Whether its rows are dense, and made of aligned groups of four elements."""
        itemsize = self.dtype.itemsize
        if self.shape[-1] % 4 or self.strides[-1] != itemsize:
            return False
        rows = self.view(self.shape[:-1], self.strides[:-1])
        return rows.aligned_to(min(4 * itemsize, ALIGNMENT))

    def aligned_to(self, boundary: int) -> bool:
        """Whether every element's address is a multiple of `boundary`."""
        if math.gcd(self.misalignment, *self.strides) % boundary == 0:
            return True
        return self.size == 0 or math.gcd(self.misalignment, *self.steps) % boundary == 0

    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> "Layout":
        """Other elements of the same memory, starting `offset` bytes on."""
        name, start, _, _, dtype, misalignment, on_host = self
        misalignment = (misalignment + offset) % ALIGNMENT
        return _new(Layout, (name, start + offset, shape, strides, dtype, misalignment, on_host))

    def permuted(self, *axes: int) -> "Layout":
        shape, strides = self.shape, self.strides
        return self.view(tuple([shape[i] for i in axes]), tuple([strides[i] for i in axes]))

    def transposed(self) -> "Layout":
        """With the last two axes swapped."""
        name, offset, shape, strides, dtype, misalignment, on_host = self
        shape, strides = shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1]
        return _new(Layout, (name, offset, shape, strides, dtype, misalignment, on_host))

    def batched(self, axes: int = 1) -> "Layout":
        """With so many more leading axes of size one."""
        name, offset, shape, strides, dtype, misalignment, on_host = self
        shape, strides = (1,) * axes + shape, (0,) * axes + strides
        return _new(Layout, (name, offset, shape, strides, dtype, misalignment, on_host))

    def with_axis(self, axis: int) -> "Layout":
        """With a new axis of size one before `axis`."""
        name, offset, shape, strides, dtype, misalignment, on_host = self
        shape, strides = (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
        return _new(Layout, (name, offset, shape, strides, dtype, misalignment, on_host))

    def shaped(self, *shape: int) -> "Layout":
        """Cut to `shape`, or broadcast to it along axes that have size one or are missing."""
        name, offset, own, strides, dtype, misalignment, on_host = self
        if 1 in own or 0 in own:
            strides = tuple([x if n > 1 else 0 for n, x in zip(own, strides, strict=False)])
        strides = (0,) * (len(shape) - len(own)) + strides
        return _new(Layout, (name, offset, shape, strides, dtype, misalignment, on_host))

    def ranked(self, rank: int) -> "Layout":
        """With as many leading axes of size one as make up `rank`, and ready to be broadcast."""
        return self.shaped(*(1,) * (rank - len(self.shape)), *self.shape)

    def sliced(self, axis: int, start: int, size: int) -> "Layout":
        """`size` entries of `axis`, from `start` on."""
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.view(shape, self.strides, start * self.strides[axis])


@functools.lru_cache(maxsize=256)  # a call's inputs, results and scratch arrays share a few shapes
def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides: Shape = ()
    for n in shape[::-1]:
        strides = (itemsize, *strides)
        itemsize *= n
    return strides


def dense(name: str, shape: Shape, dtype: DType, on_host: bool = False, offset: int = 0) -> Layout:
    """An aligned array in C order."""
    strides = dense_strides(shape, dtype.itemsize)
    return _new(Layout, (name, offset, shape, strides, dtype, 0, on_host))


def working_type(*arrays: Array | Layout | None) -> DType:
    """The type of sums and states: float64 if one of these is, which only host arrays can be."""
    for x in arrays:
        if x is not None and x.dtype == FLOAT64:
            return FLOAT64
    return FLOAT32
