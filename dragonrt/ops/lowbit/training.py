"""The products from float operands, for quantisation-aware training: two quantisers and a product.

The codes and scales are results too, since they are all that the backward pass needs. The
activation has a scale for each token, so that no token's result depends on another.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.lowbit import forward, quantize
from dragonrt.ops.lowbit.operands import token_scale_shape
from dragonrt.ops.lowbit.quantize import QUANTIZE
from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import FLOAT32, INT8
from dragonrt.runtime.layout import Array, Layout
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    x: Layout
    weight: Layout
    out: Layout
    x_codes: Layout
    x_scale: Layout
    weight_codes: Layout
    weight_scale: Layout


class Options(NamedTuple):
    weight_format: str
    calibration: str
    precision: str  # of the gradients
    out_dtype: str


class _QuantizedProduct(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = Arguments._fields[2:]

    def __init__(self, product: forward.Product, **names: str) -> None:
        super().__init__(**names)
        self._product = product

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        operands = forward.Arguments(x.x, x.x_scale, x.weight, x.weight_scale, None, x.out)
        (out,) = self._product.shapes(
            operands, forward.Options("auto", np.dtype(options.out_dtype))
        )
        return (
            out,
            Result("...", x.x.shape, INT8),
            Result("B,1,T,1", token_scale_shape(x.x), FLOAT32),
            Result("...", x.weight.shape, INT8),
            Result("", (), FLOAT32),
        )

    def check(self, x: Arguments, options: Options) -> None:
        check_options(*options[:3])
        checks.floating(x.x)
        checks.floating(x.weight)
        _, heads, _, terms = x.x.shape
        if self._product.sums_heads:
            checks.integer("y's heads", heads, 1, MAX_SIZE)
            checks.shape(x.weight, "H*L,D", (heads * terms, x.weight.shape[1]))
        else:
            own_heads, _, latent = x.weight.shape
            checks.shape(x.weight, "H,E,L", (own_heads if heads == 1 else heads, terms, latent))

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        for operand, format in _quantizers(x, options):
            QUANTIZE.launches(script, operand, format)
        operands = forward.Arguments(*x[3:], None, x.out)
        self._product.launches(script, operands, forward.Options())

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        codes = [y for call in _quantizers(x, options) for y in QUANTIZE.on_host(*call)]
        operands = forward.Arguments._make((*codes, None, None))
        return *self._product.on_host(operands, forward.Options()), *codes


def check_options(weight_format: str, calibration: str, precision: str) -> None:
    checks.one_of("weight_format", weight_format, quantize.FORMATS)
    checks.one_of("calibration", calibration, quantize.CALIBRATIONS)
    checks.one_of("precision", precision, checks.PRECISIONS)


def _quantizers(
    x: Arguments, options: Options
) -> list[tuple[quantize.Arguments, quantize.Options]]:
    activation = quantize.Arguments(x.x, None, x.x_codes, x.x_scale)
    weight = quantize.Arguments(x.weight, None, x.weight_codes, x.weight_scale)
    return [
        (activation, quantize.Options("int8", options.calibration, per_token=True)),
        (weight, quantize.Options(options.weight_format, options.calibration)),
    ]


LOWRANK = _QuantizedProduct(forward.LOWRANK)
DECODER = _QuantizedProduct(forward.DECODER, x="y")
