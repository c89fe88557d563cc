"""The matrix products' structures. Each ends in that of its epilogue."""

import functools

from dragonrt.runtime.params import F32, I32, Struct, View

KEEP = Struct("matmul::Keep")
KEEP_LOWER = Struct("matmul::KeepLower")
SCALE_TERMS = Struct("matmul::ScaleTerms", term_scales=View(2))
BLEND = Struct("matmul::Blend", alpha=F32, beta=F32)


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
