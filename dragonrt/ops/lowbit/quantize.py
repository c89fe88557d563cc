"""Numbers to codes with one scale, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.lowbit import configs
from dragonrt.ops.lowbit.configs import Decode, Encode, Measure, Settle
from dragonrt.ops.lowbit.operands import (
    Quantized,
    Scale,
    check_scale,
    codes_and_scale,
    host_scale,
    scale_number,
    scale_param,
)
from dragonrt.ops.params import Flat
from dragonrt.reference import lowbit as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import NoOptions, Result
from dragonrt.runtime.dtypes import FLOAT32, FLOAT64, INT8
from dragonrt.runtime.layout import Array, Layout
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream

_RULES = {"int8": "kNearest", "int4": "kNearest", "ternary": "kTernary", "binary": "kBinary"}
FORMATS = tuple(_RULES)
CALIBRATIONS = ("mean", "max")


def quantize(
    x: Array,
    format: str = "int8",
    *,
    calibration: str = "mean",
    scale: Any = None,
    stream: Stream = None,
) -> Quantized:
    """int8 codes [...] for the floats x [...], and their scale as a float32 array of shape ().

    With m the mean of |x|, and no scale below 1e-8:

        "int8", "int4"   scale 2 m / limit, or max |x| / limit with calibration="max"; limit 127, 7
        "ternary"        scale m; the sign, or 0 where |x| < m
        "binary"         scale m; +1 where x >= 0, else -1

    A given `scale` takes the place of the computed one. Either way, a NaN or an infinity in `x`
    makes the returned scale NaN or infinite.
    """
    return Quantized(*QUANTIZE.run((x, scale), (format, calibration), stream))


def dequantize(q: Quantized, *, stream: Stream = None) -> Array:
    """codes * scale as float32 [...], for int8 codes [...] of any shape."""
    return DEQUANTIZE.run(codes_and_scale("q", q), (), stream)[0]


class Arguments(NamedTuple):
    x: Layout
    scale: Scale | None
    codes: Layout
    used_scale: Layout


class Options(NamedTuple):
    format: str
    calibration: str


def _positive(name: str, scale: Any) -> float:
    if not 0 < (number := np.float32(scale_number(name, scale))) < np.inf:
        raise ValueError(f"{name}: expected a positive, finite number, got {number}")
    return float(number)


class _Quantize(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = "codes", "used_scale"
    number_checks = {"scale": _positive}

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        return Result("...", x.x.shape, INT8), Result("", (), FLOAT32)

    def check(self, x: Arguments, options: Options) -> None:
        checks.one_of("format", options.format, FORMATS)
        checks.one_of("calibration", options.calibration, CALIBRATIONS)
        checks.floating(x.x)
        check_scale(x.scale)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        flat, maximum = Flat(x.x), reference.uses_maximum(*options)
        parts, count = None, 0
        if x.scale is None:
            count = min(flat.blocks, Measure.most_blocks)
            parts = script.scratch(FLOAT64, max(count, 1))
            config = Measure(maximum, x.x.dtype, flat.dense)
            script.launch(config, count, configs.MEASURE(x=flat.packed, parts=parts))
        scale, divisor = (
            scale_param(x.scale or x.used_scale),
            reference.scale_divisor(*options, x.x.size),
        )
        settle = configs.SETTLE(
            parts=parts, divisor=divisor, given=scale, scale=x.used_scale, part_count=count
        )
        script.launch(Settle(maximum), 1, settle)
        encode = configs.ENCODE(
            x=flat.packed,
            codes=x.codes,
            scale=scale,
            scale_copy=x.scale and x.used_scale,
            limit=reference.LIMITS[options.format],
        )
        script.launch(Encode(x.x.dtype, flat.dense, _RULES[options.format]), flat.blocks, encode)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        if x.scale is None:
            scale = reference.calibrate(x.x, *options)
            return reference.encode(x.x, options.format, scale), scale
        given = np.float32(_positive("scale", host_scale(x.scale)))
        codes = reference.encode(x.x, options.format, given)
        return codes, given if np.isfinite(x.x).all() else np.nan


class _Codes(NamedTuple):
    codes: Layout
    scale: Scale
    out: Layout


class _Dequantize(Operation[_Codes, NoOptions]):
    arguments, options = _Codes, NoOptions
    results = ("out",)
    number_checks = {"scale": scale_number}

    def shapes(self, x: _Codes, options: NoOptions) -> Sequence[Result]:
        return [Result("...", x.codes.shape, FLOAT32)]

    def check(self, x: _Codes, options: NoOptions) -> None:
        checks.dtype(x.codes, INT8)
        check_scale(x.scale)

    def launches(self, script: Script, x: _Codes, options: NoOptions) -> None:
        decode(script, x.codes, x.scale, x.out)

    def on_host(self, x: Any, options: NoOptions) -> Sequence[Array]:
        return [reference.decode(x.codes, host_scale(x.scale))]


def decode(script: Script, codes: Layout, scale: Scale, out: Layout, run: int = 0) -> None:
    """With `run`, `scale` is a vector with an entry for each run of that many codes."""
    runs = "kAnyLength" if run else "kOneScale"
    if run >= 4 and run.bit_count() == 1:
        runs = "kPowerOfTwo"
    flat = Flat(codes)
    call = configs.DECODE(
        codes=flat.packed,
        out=out,
        scale=scale_param(scale),
        scale_stride=scale.strides[0] if run and isinstance(scale, Layout) else 0,
        run=run,
        log2_run=run.bit_length() - 1,
    )
    script.launch(Decode(flat.dense, runs), flat.blocks, call)


QUANTIZE = _Quantize()
DEQUANTIZE = _Dequantize(codes="q.codes", scale="q.scale")
