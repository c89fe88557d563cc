"""What every operation of the layer is given: its options, its sizes, and their checks."""

from typing import Any, NamedTuple

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.pool.either import Pool
from dragonrt.ops.gdn.pool.logged import LoggedPool
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages import gates
from dragonrt.ops.gdn.stages.conv import Convolution
from dragonrt.ops.gdn.stages.norm import GatedNorm
from dragonrt.reference import gdn_layer as reference
from dragonrt.reference.gdn_pool import DECAYS
from dragonrt.runtime import checks
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Layout, Shape


class Options(NamedTuple):
    key_heads: int
    gate: str = "silu"
    eps: float = 1e-6
    beta_scale: float = 1.0
    lower_bound: float | None = None
    head_map: str = "grouped"
    precision: str = "highest"
    algorithm: str = "auto"
    split_sequence: bool = False
    # Only the forward pass reads these.
    return_state: bool = True
    save: bool = False  # it also returns what spares the backward pass a recomputation
    pool_format: str = "kv"  # only serving reads this; see pool/either.py


def checked_options(
    key_heads: int,
    gate: str,
    eps: float,
    beta_scale: float,
    lower_bound: float | None,
    head_map: str,
    precision: str,
    algorithm: str,
) -> tuple[Any, ...]:
    """The first fields of `Options`."""
    key_heads = checks.integer("key_heads", key_heads, 1, validate.MAX_CHANNELS)
    checks.one_of("gate", gate, validate.GATES)
    validate.options(head_map, precision, algorithm)
    if not 0 <= (beta_scale := checks.finite_number("beta_scale", beta_scale)) <= 2:
        raise ValueError(f"beta_scale: expected a number from 0 to 2, got {beta_scale}")
    lower_bound = None if lower_bound is None else checks.finite_number("lower_bound", lower_bound)
    if lower_bound is not None and lower_bound > 0:
        raise ValueError(f"lower_bound: expected None or a number of at most 0, got {lower_bound}")
    eps = validate.epsilon("eps", eps)
    return key_heads, gate, eps, beta_scale, lower_bound, head_map, precision, algorithm


def checked_key_size(name: str, channels: int, key_heads: int, heads: int, value_size: int) -> int:
    """K, which follows from the channels of the array `name`."""
    validate.head_counts("key_heads", key_heads, heads)
    validate.head_size("gamma", value_size)
    key_size, rest = divmod(channels - heads * value_size, 2 * key_heads)
    if key_size < 1 or rest:
        raise ValueError(
            f"{name}: expected 2 * {key_heads} * K + {heads} * {value_size} channels, for the key "
            f"heads and the value heads, got {channels}"
        )
    validate.head_size(name, key_size)
    return key_size


class Inputs(NamedTuple):
    """The first arguments of each operation."""

    x: Layout
    a: Layout
    b: Layout
    z: Layout
    conv_weight: Layout
    conv_bias: Layout | None
    a_log: Layout
    dt_bias: Layout
    gamma: Layout
    history: Layout | None = None
    state: Layout | None = None


class Problem:
    """A call's inputs, with the sizes and the stages that follow from them."""

    def __init__(
        self, arguments: tuple[Any, ...], options: Options, offsets: Layout | None
    ) -> None:
        self.inputs = x = Inputs(*arguments[: len(Inputs._fields)])
        self.options, self.offsets = options, offsets
        self.batch, self.tokens, self.channels = checks.rank(x.x, "B,T,C")
        self.heads, self.value_size = checks.rank(x.z, "B,T,Hv,V")[2:]
        self.qk_channels = self.channels - self.heads * self.value_size
        self.key_size = self.qk_channels // (2 * options.key_heads)
        count, taps = validate.sequence_count(x.x, offsets), checks.rank(x.conv_weight, "C,W")[1]
        self.history_shape: Shape = count, self.channels, taps - 1
        self.state_shape: Shape = count, self.heads, self.key_size, self.value_size

    def check(self) -> None:
        x, key_heads = self.inputs, self.options.key_heads
        rows = self.batch, self.tokens, self.heads
        checks.floating(x.x)
        checks.dtype(x.z, x.x.dtype)
        checks.shape(x.z, "B,T,Hv,V", (*rows, self.value_size))
        checked_key_size("x", self.channels, key_heads, self.heads, self.value_size)
        validate.token_count("z (all tokens times heads)", self.batch * self.tokens * self.heads)
        validate.decays(x.a, "B,T,Hv", rows, self.key_size)
        validate.floats(x.b, "B,T,Hv", *rows)
        validate.serves(self.options.algorithm, x.a)
        validate.convolution(x.x, x.conv_weight, x.conv_bias)
        validate.floats(x.a_log, "Hv", self.heads)
        validate.dt_bias(x.dt_bias, x.a)
        validate.floats(x.gamma, "V", self.value_size)
        if self.offsets:
            validate.offsets(self.offsets, x.x)
        validate.floats(x.history, "N,C,W-1", *self.history_shape)
        validate.floats(x.state, "N,Hv,K,V", *self.state_shape)
        if x.state:
            checks.state_dtype(x.state)

    def check_pool(self, pool: Pool) -> None:
        pool.check()
        own = self.history_shape[1:], self.state_shape[1:]
        found = pool.history.shape[1:], pool.states.shape[1:]
        if found != own:
            raise ValueError(
                f"pool: expected slots with a history [C,W-1] = {list(own[0])} and a state "
                f"[Hv,K,V] = {list(own[1])}, got {list(found[0])} and {list(found[1])}"
            )
        if not isinstance(pool, LoggedPool):
            return
        if pool.format.by_channel != self.by_channel:
            raise ValueError(
                f"pool: expected one made for a decay by {DECAYS[self.by_channel]}, "
                f"got one for a decay by {pool.format.decay}"
            )
        if pool.format.head_map != self.options.head_map:
            raise ValueError(
                f"pool: expected one made for head_map={self.options.head_map!r}, "
                f"got one for {pool.format.head_map!r}"
            )

    @property
    def by_channel(self) -> bool:
        return len(self.inputs.a.shape) == 4

    @property
    def scale(self) -> float:
        return float(self.key_size**-0.5)

    @property
    def logits(self) -> gates.Logits:
        x, options = self.inputs, self.options
        weights = gates.Weights(x.a_log, x.dt_bias, options.beta_scale, options.lower_bound)
        return gates.Logits(x.a, x.b, weights)

    @property
    def norm(self) -> GatedNorm:
        x, options = self.inputs, self.options
        return GatedNorm(x.z, x.gamma, options.eps, options.gate == "silu")

    def convolution(self, sequences: Sequences) -> Convolution:
        x, norm = self.inputs, (self.key_size, 2 * self.options.key_heads, reference.QK_EPS)
        return Convolution(x.x, x.conv_weight, x.conv_bias, x.history, sequences, *norm)

    def split(self, h: Layout, v: Layout | None = None) -> tuple[Layout, Layout, Layout]:
        """q, k and v, as views of an array that is shaped like x, or of its two parts."""
        keys, values = (self.options.key_heads, self.key_size), (self.heads, self.value_size)

        def rows(y: Layout, first: int, heads: int, size: int) -> Layout:
            *strides, step = y.strides
            return y.view((*y.shape[:2], heads, size), (*strides, size * step, step), first * step)

        v = rows(v, 0, *values) if v else rows(h, self.qk_channels, *values)
        return rows(h, 0, *keys), rows(h, self.qk_channels // 2, *keys), v


def on_host(x: Any, options: Options, dtype: DType) -> reference.Layer:
    """The layer of an operation's NumPy arrays."""
    weights = x.conv_weight, x.a_log, x.dt_bias, x.gamma
    shared = {name: y for name, y in options._asdict().items() if name in reference.Layer._fields}
    return reference.Layer(*weights, conv_bias=x.conv_bias, **shared, dtype=dtype)
