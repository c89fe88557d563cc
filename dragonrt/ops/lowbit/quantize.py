"""Numbers to codes with one scale, or one for each token, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.lowbit import configs
from dragonrt.ops.lowbit.configs import Decode, Encode, EncodeTokens, Measure, Settle
from dragonrt.ops.lowbit.operands import (
    Quantized,
    Scale,
    check_scale,
    codes_and_scale,
    host_scale,
    is_per_token,
    scale_number,
    scale_param,
    token_scale_shape,
)
from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.ops.params import Flat
from dragonrt.reference import lowbit as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import NoOptions, Result
from dragonrt.runtime.dtypes import FLOAT32, FLOAT64, INT8
from dragonrt.runtime.layout import Array, Layout
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div
from dragonrt.runtime.streams import Stream

_RULES = {"int8": "kNearest", "int4": "kNearest", "ternary": "kTernary", "binary": "kBinary"}
FORMATS = tuple(_RULES)
CALIBRATIONS = ("mean", "max")


def quantize(
    x: Array,
    format: str = "int8",
    *,
    calibration: str = "max",
    per_token: bool = False,
    scale: Any = None,
    stream: Stream = None,
) -> Quantized:
    """int8 codes [...] for the floats x [...], and their scale as a float32 array of shape ().

    With m the mean of |x|, and no scale below 1e-8:

        "int8", "int4"   scale max |x| / limit, or 2 m / limit with calibration="mean"
                         (the limits are 127 and 7)
        "ternary"        scale m; the sign, or 0 where |x| < m
        "binary"         scale m; +1 where x >= 0, else -1

    With `per_token`, x is [B,H,T,E] and each token has a scale of its own, over its heads and
    channels. The scales are then [B,1,T,1].

    A given `scale` takes the place of the one computed scale. In every case, a NaN or an infinity
    in `x` makes its returned scale NaN or infinite.
    """
    return Quantized(*QUANTIZE.run((x, scale), (format, calibration, bool(per_token)), stream))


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
    per_token: bool = False


def _positive(name: str, scale: Any) -> float:
    if not 0 < (number := np.float32(scale_number(name, scale))) < np.inf:
        raise ValueError(f"{name}: expected a positive, finite number, got {number}")
    return float(number)


class _Quantize(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = "codes", "used_scale"
    number_checks = {"scale": _positive}

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        scales = token_scale_shape(x.x) if options.per_token else ()
        return Result("...", x.x.shape, INT8), Result("...", scales, FLOAT32)

    def check(self, x: Arguments, options: Options) -> None:
        checks.one_of("format", options.format, FORMATS)
        checks.one_of("calibration", options.calibration, CALIBRATIONS)
        checks.floating(x.x)
        if options.per_token and x.scale is not None:
            raise ValueError("scale: expected None with per_token=True, which computes the scales")
        check_scale(x.scale)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        if options.per_token:
            _encode_tokens(script, x, options)
            return
        flat, maximum = Flat(x.x), reference.uses_maximum(*options[:2])
        parts, count = None, 0
        if x.scale is None:
            count = min(flat.blocks, Measure.most_blocks)
            parts = script.scratch(FLOAT64, max(count, 1))
            config = Measure(maximum, x.x.dtype, flat.dense)
            script.launch(config, count, configs.MEASURE(x=flat.packed, parts=parts))
        scale, divisor = (
            scale_param(x.scale or x.used_scale),
            reference.scale_divisor(options.format, options.calibration, x.x.size),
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


def _encode_tokens(script: Script, x: Arguments, options: Options) -> None:
    (batch, heads, tokens, channels), (format, calibration, _) = x.x.shape, options
    if max(batch * tokens, heads * channels) > MAX_SIZE:
        raise ValueError(
            f"{x.x.name}: expected B*T and H*E of at most {MAX_SIZE}, got shape {list(x.x.shape)}"
        )
    maximum = reference.uses_maximum(format, calibration)
    config = EncodeTokens(x.x.dtype, x.x.holds_quads, maximum, _RULES[format])
    # The fewest warps that hold a token in their registers, or else the whole block.
    threads = ceil_div(heads * ceil_div(channels, 4), config.held_quads)
    log2_team = (min(max(threads, 32), config.threads) - 1).bit_length()
    call = configs.ENCODE_TOKENS(
        x=x.x.permuted(0, 2, 1, 3),
        codes=x.codes.permuted(0, 2, 1, 3),
        scales=x.used_scale,
        divisor=reference.scale_divisor(format, calibration, heads * channels),
        limit=reference.LIMITS[format],
        all_tokens=batch * tokens,
        tokens=tokens,
        heads=heads if channels else 0,
        channels=channels,
        log2_team=log2_team,
    )
    script.launch(config, ceil_div(batch * tokens, config.threads >> log2_team), call)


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
        check_scale(x.scale, x.codes)

    def launches(self, script: Script, x: _Codes, options: NoOptions) -> None:
        decode(script, x.codes, x.scale, x.out, x.codes.shape[3] if is_per_token(x.scale) else 0)

    def on_host(self, x: Any, options: NoOptions) -> Sequence[Array]:
        return [reference.decode(x.codes, host_scale(x.scale))]


def decode(script: Script, codes: Layout, scale: Scale, out: Layout, run: int = 0) -> None:
    """With `run`, each run of that many codes has a scale: from a vector, or its token's."""
    strides = scale.strides if run and isinstance(scale, Layout) else (0,)
    by_token = len(strides) == 4
    _, heads, tokens, _ = codes.shape if by_token else (0, 0, 0, 0)
    runs = "kAnyLength" if run else "kOneScale"
    if run >= 4 and run.bit_count() == 1:
        runs = "kPowerOfTwo"
    flat = Flat(codes)
    call = configs.DECODE(
        codes=flat.packed,
        out=out,
        scale=scale_param(scale),
        scale_stride=strides[2 if by_token else 0],
        run=run,
        log2_run=run.bit_length() - 1,
        tokens=tokens,
        batch_runs=heads * tokens,
        batch_stride=strides[0],
    )
    script.launch(Decode(flat.dense, runs, by_token), flat.blocks, call)


QUANTIZE = _Quantize()
DEQUANTIZE = _Dequantize(codes="q.codes", scale="q.scale")
