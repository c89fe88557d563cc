"""`dragonrt.gated_delta_rule_step`: decoding on a pool of states."""

import struct
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from dragonrt.ops import checks
from dragonrt.ops.call import NamedLayouts, Plan, layouts_of, take
from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.serving import pool
from dragonrt.ops.gdn.serving.configs import Step
from dragonrt.ops.host import working_type
from dragonrt.ops.script import Script, any_floats, refs, view
from dragonrt.ops.shortcut import with_shortcut
from dragonrt.ops.sizes import ceil_div, round_up
from dragonrt.reference import gdn_serving as reference
from dragonrt.runtime.arrays import ALIGNMENT, Array, Layout, dense_layout
from dragonrt.runtime.device import Stream, cached_plan
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, FLOAT64, INDICES

_REQUIRED = "q", "k", "v", "g", "beta", "state"
_OPTIONAL = "slots", "write_slots", "a_log", "dt_bias", "z", "gamma", "out"


class _Options(NamedTuple):
    eps: float
    gate: str
    scale: float | None
    normalize_qk: bool
    head_map: str
    state_layout: str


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
        q, k: [B,T,Hk,K]. v: [B,T,Hv,V], like the output. g, beta: [B,T,Hv].
        state: a pool [P,Hv,K,V], float32 or bfloat16, updated in place.
        slots: [B], where each row's state is; b by default. A slot outside the pool marks a row
            of padding: its output is zero, and it writes no state.
        write_slots: [B] for the last state, or [B,T] for the state after each token; `slots` by
            default. An entry outside the pool writes nothing.
        a_log, dt_bias: [Hv]. With them, g and beta are the logits of `gdn_gates`.
        z, gamma: [B,T,Hv,V] and [V]. With them, the output gets the norm and the gate of
            `gdn_recurrence`, by `eps` and `gate`.
        scale, normalize_qk, head_map, state_layout, stream: as in `gated_delta_rule`.
        out: an array to write to.
    """
    arrays = q, k, v, g, beta, state, slots, write_slots, a_log, dt_bias, z, gamma, out
    return _step(arrays, (eps, gate, scale, normalize_qk, head_map, state_layout), stream)


def _carefully(
    arrays: dict[str, Array], given: tuple[Any, ...], stream: Stream
) -> tuple[Plan, Array]:
    eps, gate, scale, normalize_qk, head_map, state_layout = given
    checks.one_of("gate", gate, validate.GATES)
    checks.one_of("head_map", head_map, validate.HEAD_MAPS)
    checks.one_of("state_layout", state_layout, validate.STATE_LAYOUTS)
    scale = None if scale is None else checks.finite_number("scale", scale)
    options = _Options(
        validate.epsilon(eps), gate, scale, bool(normalize_qk), head_map, state_layout
    )
    tensors = take({name: arrays.pop(name) for name in _REQUIRED}, **arrays)
    plan = _plan(layouts_of(tensors), options)
    pool.check_written("state", tensors)
    return plan, plan.execute(tensors, stream, partial(_on_host, options))[0]


_step = with_shortcut(_REQUIRED + _OPTIONAL, _carefully)


def _check(x: Mapping[str, Layout], swapped: bool) -> None:
    validate.sequences(x["q"], x["k"], x["v"], x["g"], x["beta"])
    (batch, tokens, heads, value_size), state = x["v"].shape, x["state"]
    checks.dtype("state", state, FLOAT32, BFLOAT16, *([] if state.device else [FLOAT64]))
    axes, matrix = "P,Hv,V,K" if swapped else "P,Hv,K,V", (x["q"].shape[3], value_size)
    size = checks.rank("state", state, axes)[0]
    checks.shape("state", state, axes, (size, heads, *(matrix[::-1] if swapped else matrix)))
    pool.check_slots("state", state, x.get("slots"), batch)
    if write_slots := x.get("write_slots"):
        checks.dtype("write_slots", write_slots, *INDICES)
        if write_slots.shape not in ((batch,), (batch, tokens)):
            raise ValueError(
                f"write_slots: expected shape [B] or [B,T] = {[batch, tokens]}, "
                f"got {list(write_slots.shape)}"
            )
    for pair in (("a_log", "dt_bias"), ("z", "gamma")):
        for name, other in (pair, pair[::-1]):
            if name not in x and other in x:
                raise ValueError(f"{name}: expected an array, since {other} is given, got None")
    for name, axes, size in (
        ("a_log", "Hv", heads),
        ("dt_bias", "Hv", heads),
        ("gamma", "V", value_size),
    ):
        if name in x:
            checks.floating(name, x[name])
            checks.shape(name, x[name], axes, (size,))
    if "z" in x:
        checks.dtype("z", x["z"], x["v"].dtype)
        checks.shape("z", x["z"], "B,T,Hv,V", x["v"].shape)
    if "out" in x:
        checks.output("out", x["out"], x["v"].dtype, "B,T,Hv,V", x["v"].shape)


@cached_plan
def _plan(named: NamedLayouts, options: _Options) -> Plan:
    x = dict(named)
    device = checks.common_device(x)
    _check(x, options.state_layout == "vk")
    out = x.setdefault("out", dense_layout(device, x["v"].shape, x["v"].dtype))
    return Plan.of(device, {"out": out}, lambda _: _script(x, options))


def _script(layouts: Mapping[str, Layout], options: _Options) -> Script:
    x, script = refs(layouts), Script()
    q, k, v, g, beta = (layouts[name] for name in ("q", "k", "v", "g", "beta"))
    (batch, tokens, key_heads, key_size), (heads, value_size) = q.shape, v.shape[2:]
    state = x["state"].transposed() if options.state_layout == "vk" else x["state"]
    by_key, by_value = map(abs, state.layout.strides[2:])
    keys_dense, gated = key_size > 1 and by_key < by_value, "z" in layouts
    lines = (state.transposed() if keys_dense else state).layout
    config = Step(
        *(q.dtype, g.dtype, beta.dtype, q.dtype, key_size, value_size, options.normalize_qk),
        state=state.layout.dtype,
        keys_dense=keys_dense,
        vectorized_pool=lines.holds_quads,
        vectorized_keys=q.holds_quads and k.holds_quads,
        logits="a_log" in layouts,
        gated=gated,
        silu=gated and options.gate == "silu",
    )
    raw = None
    if gated and tokens * round_up(value_size, 4) > config.raw_floats:
        raw = script.scratch(FLOAT32, *v.shape)
    write_rank = len(x["write_slots"].shape) if x["write_slots"] else 0
    whole_lines = lines.tileable and lines.shape[3] * lines.dtype.itemsize % ALIGNMENT == 0
    prefetches = whole_lines and "slots" not in layouts
    idle = tokens == 0 and write_rank != 1
    scale = key_size**-0.5 if options.scale is None else options.scale
    script.launch(
        config,
        0 if idle else batch * heads * ceil_div(value_size, config.block_columns),
        *(x["q"], x["k"], x["v"], view(x["z"], 4), x["g"], x["beta"]),
        *(x["out"], state, view(raw, 4)),
        *pool.slot_fields(x["slots"], state.layout),
        *pool.slot_fields(x["write_slots"], state.layout),
        *(field for name in ("a_log", "dt_bias", "gamma") for field in any_floats(x[name])),
        *(tokens, key_heads, heads, options.head_map == "cyclic", write_rank == 2),
        prefetches,
        struct.pack("=2f", scale, options.eps),
    )
    return script


def _on_host(options: _Options, arrays: Mapping[str, Array]) -> list[Array]:
    inputs = {name: x for name, x in arrays.items() if name != "out"}
    dtype = working_type(inputs["q"], inputs["state"])
    return [reference.step(**inputs, **options._asdict(), dtype=dtype)]
