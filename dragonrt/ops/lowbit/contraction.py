"""Every low-bit product as one tiled matrix product, its axes named by letters."""

from typing import NamedTuple

from dragonrt.ops.lowbit.configs import RawDp4a
from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.configs import Types
from dragonrt.ops.matmul.product import split_count, split_product
from dragonrt.runtime.dtypes import FLOAT32, INT8, INT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import Packed, Struct
from dragonrt.runtime.script import Script

LONGEST_INTEGER_SUM = 131_071  # one more product of -128 and -128 would wrap int32
# Tensor cores truncate as they accumulate, which biases a sum by up to 3e-9 a term.
_LONGEST_FLOAT_SUM = 8192


class Method(NamedTuple):
    algorithm: str
    epilogue: Struct  # of kernels/lowbit/epilogue.cuh or kernels/matmul/epilogue.cuh
    limbs: int = 1


class Contraction(NamedTuple):
    """The axes of a, b and the result, and those that play each role of matmul/product.cuh.

    `roles` lists outer, inner, addend, row, column and term. "_" is an axis of size one.
    """

    a: str
    b: str
    c: str
    roles: str

    def arrange(self, a: Layout, b: Layout, c: Layout) -> tuple[choose.Operands, Layout]:
        """An array that lacks an axis, or has one entry of it, is shared along it."""
        named = (self.a, a), (self.b, b), (self.c, c)
        sizes = {"_": 1}
        for letters, layout in named:
            for letter, size in zip(letters, layout.shape, strict=True):
                sizes[letter] = size if sizes.get(letter, 1) == 1 else sizes[letter]
        swap = str.maketrans("bt", "tb") if _swapped(sizes["b"], sizes["t"]) else {}
        outer, inner, addend, row, column, term = list(self.roles.translate(swap))
        batch = outer + inner
        orders = batch + addend + row + term, batch + addend + column + term, batch + row + column
        views = []
        for (letters, layout), order in zip(named, orders, strict=True):
            axes = zip(letters, layout.shape, layout.strides, strict=True)
            strides = {letter: stride for letter, size, stride in axes if size > 1}
            shape = tuple(sizes[letter] for letter in order)
            views.append(layout.view(shape, tuple(strides.get(letter, 0) for letter in order)))
        return choose.Operands(views[0], views[1], may_split=True), views[2]


def _swapped(batch: int, tokens: int) -> bool:
    """Batch rows and tokens are interchangeable; tiles are fuller along the longer of the two."""
    return batch > tokens


def token_scales(scale: Layout) -> Layout:
    """[B,1,T,1] as a forward product's [outer, row], or a weight gradient's [addend, term]."""
    matrix = scale.view(scale.shape[::2], scale.strides[::2])
    return matrix.transposed() if _swapped(*matrix.shape) else matrix


def contract(
    script: Script,
    axes: Contraction,
    arrays: tuple[Layout, Layout, Layout],
    method: Method,
    epilogue: Packed,
) -> None:
    """`arrays` are a, b and the result."""
    (x, c), target, algorithm = axes.arrange(*arrays), script.target, method.algorithm
    if algorithm == "raw":
        raw = RawDp4a(INT32, INT32, FLOAT32, method.epilogue, limbs=1, rows=1, columns=128)
        split_product(script, raw, x, c, epilogue, splits=1)
        return
    tensor_cores = target.arch.features["mma"]
    if algorithm == "mma" and not tensor_cores:
        raise ValueError(
            f"algorithm: 'mma' cannot serve this call: it needs compute_80, and the architecture "
            f"is {target.arch}"
        )
    on_tensor_cores = tensor_cores and algorithm in ("auto", "mma")
    kernel = choose.tensor_core_kernel if on_tensor_cores else choose.multiply_add_kernel
    config = kernel(target, Types(x.a.dtype, INT8, c.dtype, method.epilogue, method.limbs), x)
    longest = LONGEST_INTEGER_SUM if x.a.dtype == INT8 else _LONGEST_FLOAT_SUM
    split_product(script, config, x, c, epilogue, split_count(config, x, target.sm_count, longest))
