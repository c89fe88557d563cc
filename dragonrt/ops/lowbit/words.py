"""Four codes to an int32 word, as dp4a takes them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dragonrt.ops.lowbit import configs
from dragonrt.ops.params import Flat
from dragonrt.reference import lowbit as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import INT8, INT32
from dragonrt.runtime.layout import Array, Layout
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div
from dragonrt.runtime.streams import Stream


def pack_i8x4(codes: Array, axis: int = -1, *, stream: Stream = None) -> Array:
    """int8 codes [...,N,...] as int32 words [...,ceil(N/4),...], along `axis`.

    Code 4p + j, clamped to +-127, is byte j of word p. The last word is padded with zeros.
    """
    return PACK_WORDS.run((codes,), (checks.index("axis", axis), None), stream)[0]


def unpack_i8x4(words: Array, length: int, axis: int = -1, *, stream: Stream = None) -> Array:
    """The first int8 codes [...,length,...] of the int32 words [...,W,...], along `axis`."""
    options = checks.index("axis", axis), checks.index("length", length)
    return UNPACK_WORDS.run((words,), options, stream)[0]


class Arguments(NamedTuple):
    source: Layout
    out: Layout


class Options(NamedTuple):
    axis: int
    length: int | None  # the codes to unpack; None to pack


class _Words(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        shape, axis, length = list(x.source.shape), _axis(x.source, options), options.length
        shape[axis] = ceil_div(shape[axis], 4) if length is None else length
        return [Result("...", tuple(shape), INT32 if length is None else INT8)]

    def check(self, x: Arguments, options: Options) -> None:
        checks.dtype(x.source, INT8 if options.length is None else INT32)
        if options.length is not None:
            checks.integer("length", options.length, 0, 4 * x.source.shape[options.axis])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        flat, axis, pack = Flat(x.source), _axis(x.source, options), options.length is None
        codes, words = (x.source, x.out) if pack else (x.out, x.source)
        config = configs.Words(flat.dense, pack)
        call = configs.WORDS(
            source=flat.packed,
            target=x.out,
            count=x.out.size,
            codes=codes.shape[axis],
            words=words.shape[axis],
            inner=math.prod(x.out.shape[axis + 1 :]),
        )
        script.launch(config, ceil_div(x.out.size, config.threads), call)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        if options.length is None:
            return [reference.pack_i8x4(x.source, options.axis)]
        return [reference.unpack_i8x4(x.source, options.length, options.axis)]


def _axis(x: Layout, options: Options) -> int:
    rank = len(x.shape)
    if rank == 0:
        raise ValueError(f"{x.name}: expected at least one axis, got shape []")
    return checks.integer("axis", options.axis, -rank, rank - 1) % rank


PACK_WORDS, UNPACK_WORDS = _Words(source="codes"), _Words(source="words")
