"""The layer's convolution alone, forward and backward, for `dragonrt.torch.causal_conv1d`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.sequences import find_sequences
from dragonrt.ops.gdn.stages.conv import Convolution, conv
from dragonrt.ops.gdn.stages.conv_backward import Gradients, conv_backward
from dragonrt.ops.gdn.stages.sums import sum_partials
from dragonrt.reference import gdn_parts as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    x: Layout
    weight: Layout
    bias: Layout | None
    history: Layout | None
    cu_seqlens: Layout | None
    out: Layout


class BackwardArguments(NamedTuple):
    x: Layout
    weight: Layout
    bias: Layout | None
    history: Layout | None
    cu_seqlens: Layout | None
    grad_output: Layout
    x_gradient: Layout
    weight_gradient: Layout
    bias_gradient: Layout | None
    history_gradient: Layout | None


class Options(NamedTuple):
    silu: bool


def _check(x: Arguments | BackwardArguments) -> None:
    batch, tokens, channels = checks.rank(x.x, "B,T,C")
    validate.token_count("x (all tokens)", batch * tokens)
    validate.convolution(x.x, x.weight, x.bias)
    count = validate.sequence_count(x.x, x.cu_seqlens)
    if x.cu_seqlens:
        validate.offsets(x.cu_seqlens, x.x)
    validate.floats(x.history, "N,C,W-1", count, channels, x.weight.shape[1] - 1)


class _Forward(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)
    uploads = ("cu_seqlens",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return [like(x.x)]

    def check(self, x: Arguments, options: Options) -> None:
        _check(x)

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.x, "B,T,C")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        sequences = find_sequences(script, x.cu_seqlens, x.out)
        conv(script, Convolution(*x[:4], sequences, silu=options.silu), x.out, None)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        convolution = reference.Convolution(x.weight, x.bias, silu=options.silu)
        return reference.conv(convolution, x.x, x.history, x.cu_seqlens, working_type(x.x))[:1]


class _Backward(Operation[BackwardArguments, Options]):
    arguments, options = BackwardArguments, Options
    results = tuple(f"{name}_gradient" for name in Gradients._fields)
    uploads = ("cu_seqlens",)

    def shapes(self, x: BackwardArguments, options: Options) -> Sequence[Result | None]:
        return list(map(like, x[:4]))

    def check(self, x: BackwardArguments, options: Options) -> None:
        _check(x)
        checks.dtype(x.grad_output, x.x.dtype)
        checks.shape(x.grad_output, "B,T,C", x.x.shape)

    def host_indices(
        self, indices: np.ndarray[Any, Any], x: BackwardArguments
    ) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.x, "B,T,C")[1])

    def launches(self, script: Script, x: BackwardArguments, options: Options) -> None:
        sequences = find_sequences(script, x.cu_seqlens, x.x_gradient)
        inputs = Convolution(*x[:4], sequences, silu=options.silu)
        sum_partials(script, conv_backward(script, inputs, x.grad_output, None, Gradients(*x[6:])))

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        convolution = reference.Convolution(x.weight, x.bias, silu=options.silu)
        given = x.x, x.history, x.cu_seqlens, x.grad_output
        return reference.conv_backward(convolution, *given, dtype=working_type(x.x))


CONVOLUTION, CONVOLUTION_BACKWARD = _Forward(), _Backward()
