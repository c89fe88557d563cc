"""What both passes of the layer share: its sizes, their checks, and its integer arguments."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from dragonrt.ops.bdh import kernels
from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.ops.recurrent.chunking import LONGEST_CHUNK
from dragonrt.ops.recurrent.configs import Mask
from dragonrt.reference import bdh as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, INDICES, INT64, DType
from dragonrt.runtime.layout import Array, Layout, Scalar, Shape
from dragonrt.runtime.params import Packed
from dragonrt.runtime.sizes import ceil_div, round_up

LAST_POSITION = 2**62  # so that adding T cannot overflow


class Options(NamedTuple):
    theta: float = 65536.0
    dropout: float = 0.0
    return_state: bool = True
    save: bool = False  # the forward pass also returns what spares the backward pass the most


class Inputs(Protocol):
    @property
    def x(self) -> Layout: ...
    @property
    def encoder(self) -> Layout: ...
    @property
    def encoder_v(self) -> Layout: ...
    @property
    def decoder(self) -> Layout: ...
    @property
    def rho(self) -> Layout | None: ...
    @property
    def position(self) -> Layout | Scalar | None: ...
    @property
    def seed(self) -> Layout | Scalar | None: ...


def checked_theta(theta: object) -> float:
    if not (number := checks.finite_number("theta", theta)) >= 1:
        raise ValueError(f"theta: expected a number of at least 1, got {theta}")
    return number


def checked_dropout(dropout: object) -> float:
    if not 0 <= (number := checks.finite_number("dropout", dropout)) < 1:
        raise ValueError(f"dropout: expected a probability from 0 to below 1, got {dropout}")
    return number


def checked_position(name: str, position: object) -> int:
    return checks.integer(name, position, 0, LAST_POSITION)


def checked_seed(name: str, seed: object) -> int:
    return checks.integer(name, seed, -(2**63), 2**64 - 1) % 2**64


NUMBER_CHECKS = {"position": checked_position, "seed": checked_seed}


def check_weights(encoder: Shape, encoder_v: Shape, decoder: Shape) -> None:
    if len(encoder) != 3 or min(encoder) < 1 or max(encoder[0] * encoder[2], encoder[1]) > MAX_SIZE:
        raise ValueError(
            f"encoder: expected shape [H,D,N], with D and H*N from 1 to {MAX_SIZE}, "
            f"got {list(encoder)}"
        )
    heads, width, neurons = encoder
    if neurons % 2:
        raise ValueError(f"encoder: expected an even N, since rope turns pairs, got {neurons}")
    others = (
        ("encoder_v", "H,D,N", encoder, encoder_v),
        ("decoder", "H*N,D", (heads * neurons, width), decoder),
    )
    for name, axes, expected, given in others:
        if given != expected:
            raise ValueError(
                f"{name}: expected shape [{axes}] = {list(expected)}, as encoder has it, "
                f"got {list(given)}"
            )


def host_positions(positions: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if positions.size and positions.dtype.kind not in "iu":
        raise TypeError(f"position: expected integers, got {positions.dtype}")
    for position in (positions.min(), positions.max()) if positions.size else ():
        checked_position("position", position)
    return positions.astype(INT64)


class Problem:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.inputs, self.options = inputs, options
        self.batch, self.tokens, _ = checks.rank(inputs.x, "B,T,D")
        self.heads, self.width, self.neurons = checks.rank(inputs.encoder, "H,D,N")
        # Of the intermediates, which would outgrow float16.
        self.operand = BFLOAT16 if inputs.x.dtype == BFLOAT16 else FLOAT32

    def state(self, dtype: DType = FLOAT32) -> Result:
        return Result("B,H,N,D", (self.batch, self.heads, self.neurons, self.width), dtype)

    @property
    def is_one_chunk(self) -> bool:
        return self.inputs.rho is None and 0 < self.tokens <= LONGEST_CHUNK

    @property
    def saved(self) -> tuple[Result, Result, Result | None]:
        """a, z and, for one chunk, the attention's P."""
        rows, side = (self.batch, self.heads), round_up(self.tokens, Mask.side)
        return (
            Result("B,H,T,D", (*rows, self.tokens, self.width), self.operand),
            Result("B,T,D", self.inputs.x.shape, FLOAT32),
            Result("B,H,T,T", (*rows, side, side), self.operand) if self.is_one_chunk else None,
        )

    def check(self) -> None:
        x = self.inputs
        check_weights(x.encoder.shape, x.encoder_v.shape, x.decoder.shape)
        for array in x.x, x.encoder, x.encoder_v, x.decoder:
            checks.floating(array)
        checks.shape(x.x, "B,T,D", (self.batch, self.tokens, self.width))
        if self.batch * self.tokens * self.heads > MAX_SIZE:
            raise ValueError(
                f"x: expected B*T*H of at most {MAX_SIZE}, got shape {list(x.x.shape)}"
            )
        if x.rho and x.position is None:
            raise ValueError(
                "position: expected beside rho the number of tokens that it holds, got None"
            )
        if self.options.dropout and x.seed is None:
            raise ValueError("seed: expected one beside a dropout, got None")
        if isinstance(x.position, Layout):
            if not x.position.on_host:
                checks.dtype(x.position, *INDICES)
            if x.position.shape:
                checks.shape(x.position, "B", (self.batch,))
        if isinstance(x.seed, Layout):
            checks.dtype(x.seed, *INDICES)
            if x.seed.size != 1:
                raise ValueError(f"seed: expected one number, got shape {list(x.seed.shape)}")

    def by_head(self, decoder: Layout) -> Layout:
        """From [H*N,D] to [H,N,D]."""
        strides = self.neurons * decoder.strides[0], *decoder.strides
        return decoder.view((self.heads, self.neurons, self.width), strides)

    @property
    def rope(self) -> Packed:
        step = -2 * math.log2(self.options.theta) / self.neurons
        return kernels.ROPE(positions=_integers(self.inputs.position), exponent_step=step)

    @property
    def dropout_scale(self) -> float:
        return 1 / (1 - self.options.dropout)

    @property
    def dropout(self) -> Packed:
        return kernels.DROPOUT(
            seed=_integers(self.inputs.seed),
            threshold=reference.dropout_threshold(self.options.dropout),
            quads=ceil_div(self.neurons, 4),
            scale=self.dropout_scale,
        )


def _integers(x: Layout | Scalar | None) -> Packed | None:
    if isinstance(x, Layout):
        stride = x.strides[0] if x.size > 1 else 0
        return kernels.INTEGERS(data=x, stride=stride, bytes=x.dtype.itemsize, number=None)
    return x and kernels.INTEGERS(data=None, stride=0, bytes=0, number=x)


class OnHost:
    """A call's NumPy arrays in the type to compute in, with defaults for those that are None."""

    def __init__(self, x: Any, options: Options, dtype: DType) -> None:
        weights = (
            weight.astype(dtype, copy=False) for weight in (x.encoder, x.encoder_v, x.decoder)
        )
        self.layer = reference.Layer._make((*weights, options.theta))
        self.x = x.x.astype(dtype)
        self.positions = np.broadcast_to(0 if x.position is None else x.position, len(x.x))
        self.dropout = options.dropout, 0 if x.seed is None else np.asarray(x.seed).item() % 2**64

    def state(self, given: Array) -> Array:
        if given is not None:
            return given.astype(self.x.dtype)
        heads, width, neurons = self.layer.encoder.shape
        return np.zeros((len(self.x), heads, neurons, width), self.x.dtype)
