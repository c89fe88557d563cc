"""`dragonrt.gated_delta_rule_step`: decoding on a pool of states."""

from collections.abc import Sequence
from typing import Any

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.serving import step_kernel
from dragonrt.ops.gdn.serving.step_kernel import Arguments, Options
from dragonrt.ops.gdn.slots import check_slots, check_write_slots
from dragonrt.ops.gdn.stages.gates import Weights
from dragonrt.reference import gdn_serving as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.layout import Array, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream


def gated_delta_rule_step(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    slots: Array = None,
    write_slots: Array = None,
    a_log: Array = None,
    dt_bias: Array = None,
    z: Array = None,
    gamma: Array = None,
    eps: float = 1e-6,
    gate: str = "silu",
    scale: float | None = None,
    normalize_qk: bool = False,
    head_map: str = "grouped",
    state_layout: str = "kv",
    out: Array = None,
    stream: Stream = None,
) -> Array:
    """A few tokens of `gated_delta_rule` for each of B rows, in one launch and in float32.

    Args:
        q, k: [B,T,Hk,K]. v: [B,T,Hv,V], like the output. beta: [B,T,Hv].
        g: [B,T,Hv], or [B,T,Hv,K] for a decay by channel.
        state: a pool [P,Hv,K,V], of any float type, updated in place.
        slots: [B], where each row's state is; b by default. A slot outside the pool marks a row
            of padding: its output is zero, and it writes no state.
        write_slots: [B] for the last state, or [B,T] for the state after each token; `slots` by
            default. An entry outside the pool writes nothing.
        a_log, dt_bias: [Hv]. With them, g and beta are the logits of `gdn_gates`. For a
            decay by channel, dt_bias is [Hv,K].
        z, gamma: [B,T,Hv,V] and [V]. With them, the output gets the norm and the gate of
            `gdn_recurrence`, by `eps` and `gate`.
        scale, normalize_qk, head_map, state_layout, stream: as in `gated_delta_rule`.
        out: an array to write to.
    """
    return STEP.run(
        (q, k, v, g, beta, state, slots, write_slots, a_log, dt_bias, z, gamma, out),
        (gate, head_map, state_layout, bool(normalize_qk), eps, scale),
        stream,
    )[0]


class _Step(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)
    updates = ("state",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        return [Result("B,T,Hv,V", x.v.shape, x.v.dtype)]

    def check(self, x: Arguments, options: Options) -> None:
        checks.one_of("gate", options.gate, validate.GATES)
        checks.one_of("head_map", options.head_map, validate.HEAD_MAPS)
        checks.one_of("state_layout", options.state_layout, validate.STATE_LAYOUTS)
        validate.epsilon("eps", options.eps)
        if options.scale is not None:
            checks.finite_number("scale", options.scale)
        validate.rows(x.q, x.k, x.v, x.g, x.beta)
        batch, tokens, heads, value_size = x.v.shape
        checks.floating(x.state)
        axes, shape = validate.state_shape(x.q, x.v, None, options.state_layout)
        axes = axes.replace("N", "P")
        checks.shape(x.state, axes, (checks.rank(x.state, axes)[0], *shape[1:]))
        check_slots(x.state, x.slots, batch)
        if x.write_slots:
            check_write_slots(x.write_slots, batch, (batch, tokens))
        for pair in (("a_log", "dt_bias"), ("z", "gamma")):
            for name, other in (pair, pair[::-1]):
                if getattr(x, other) and not getattr(x, name):
                    raise ValueError(f"{name}: expected an array, since {other} is given, got None")
        validate.floats(x.a_log, "Hv", heads)
        if x.dt_bias:
            validate.dt_bias(x.dt_bias, x.g)
        validate.floats(x.gamma, "V", value_size)
        if x.z:
            checks.dtype(x.z, x.v.dtype)
            checks.shape(x.z, "B,T,Hv,V", x.v.shape)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        step_kernel.launch(script, x, options, Weights(x.a_log, x.dt_bias))

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        inputs = dict(zip(x._fields[:-1], x, strict=False))
        return [reference.step(**inputs, **options._asdict(), dtype=working_type(x.q, x.state))]


STEP = _Step()
