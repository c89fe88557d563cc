"""The matrix products' structures. Each ends in that of its epilogue."""

import functools

from dragonrt.runtime.params import F32, I32, POINTER, TENSOR_MAP, Field, Struct, View

KEEP = Struct("matmul::Keep")
KEEP_LOWER = Struct("matmul::KeepLower")
SCALE_TERMS = Struct("matmul::ScaleTerms", term_scales=View(2))
BLEND = Struct("matmul::Blend", alpha=F32, beta=F32)


class FusedEpilogue(Struct):
    """One of kernels/matmul/fused.cuh, which reads so many arrays like c."""

    def __init__(self, name: str, reads: int, /, **fields: Field | Struct) -> None:
        super().__init__(name, **fields)
        self.reads = reads


class RowEpilogue(Struct):
    """One of kernels/matmul/rows.cuh."""

    counted_rows = 8  # that share one of its `arrivals`


STORE = FusedEpilogue("matmul::Store<false>", 0)
ADD = FusedEpilogue("matmul::Store<true>", 1)
STREAMED_MAPS = Struct("matmul::streamed_wgmma::TensorMaps", c=TENSOR_MAP, twin=TENSOR_MAP)


@functools.cache
def product_call(epilogue: Struct) -> Struct:
    return Struct(
        "matmul::Call",
        a=View(5),
        b=View(5),
        c=View(5),
        outers=I32,
        inners=I32,
        addends=I32,
        rows=I32,
        columns=I32,
        terms=I32,
        splits=I32,
        tiles=I32,
        epilogue=epilogue,
    )


@functools.cache
def add_splits_call(epilogue: Struct) -> Struct:
    return Struct(
        "matmul::add_splits::Call",
        parts=View(5),
        c=View(4),
        splits=I32,
        outers=I32,
        inners=I32,
        rows=I32,
        columns=I32,
        epilogue=epilogue,
    )


@functools.cache
def apply_epilogue_call(epilogue: Struct) -> Struct:
    return Struct(
        "matmul::apply_epilogue::Call",
        sums=POINTER,
        c=View(5),
        inners=I32,
        rows=I32,
        columns=I32,
        epilogue=epilogue,
    )
