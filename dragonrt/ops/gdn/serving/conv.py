"""`dragonrt.gdn_conv`: from the layer's first projection to its q, k and v."""

import struct
from collections.abc import Mapping

from dragonrt.ops import checks
from dragonrt.ops.call import NamedLayouts, Plan, layouts_of, take
from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.configs import MAX_HEAD_SIZE
from dragonrt.ops.gdn.serving import pool
from dragonrt.ops.gdn.serving.configs import Conv
from dragonrt.ops.host import working_type
from dragonrt.ops.script import Script, refs
from dragonrt.ops.sizes import ceil_div
from dragonrt.reference import gdn_serving as reference
from dragonrt.runtime.arrays import Array, Layout, dense_layout
from dragonrt.runtime.device import Stream, cached_plan

_MAX_CHANNELS = 2**30


def gdn_conv(
    x: Array,
    weight: Array,
    history: Array,
    *,
    key_heads: int,
    head_size: int,
    eps: float = 1e-5,
    slots: Array = None,
    out: Array = None,
    stream: Stream = None,
) -> Array:
    """A causal convolution of each channel, SiLU, then the L2 norm of q and k; shaped like x.

    Args:
        x: [T,C], or [B,T,C] for a batch.
        weight: [C,W], W up to 16; the last tap is on the current token.
        history: [C,W-1], the inputs before x, oldest first, updated in place. For a batch, a
            pool [P,C,W-1].
        key_heads, head_size: each of the first 2 key_heads rows of head_size channels is
            multiplied by rsqrt(sum of squares + eps).
        slots: [B], as in `gated_delta_rule_step`.
        out: an array to write to.
        stream: CuPy's current stream by default. The call only enqueues.
    """
    key_heads = checks.integer("key_heads", key_heads, 0, _MAX_CHANNELS)
    head_size = checks.integer("head_size", head_size, 1, MAX_HEAD_SIZE)
    eps = validate.epsilon(eps)
    tensors = take({"x": x, "weight": weight, "history": history}, slots=slots, out=out)
    plan = _plan(layouts_of(tensors), key_heads, head_size, eps)
    pool.check_written("history", tensors)

    def on_host(_: object) -> list[Array]:
        batch = (x, weight, history) if x.ndim == 3 else (x[None], weight, history[None])
        return [reference.conv(*batch, key_heads, head_size, eps, slots, working_type(x))]

    return plan.execute(tensors, stream, on_host)[0]


def _check(layouts: Mapping[str, Layout], normalised_channels: int) -> None:
    x, weight, history = (layouts[name] for name in ("x", "weight", "history"))
    for name in ("x", "weight", "history"):
        checks.floating(name, layouts[name])
    if len(x.shape) not in (2, 3):
        raise ValueError(f"x: expected shape [T,C] or [B,T,C], got {list(x.shape)}")
    (*batch, tokens, channels), taps = x.shape, checks.rank("weight", weight, "C,W")[1]
    validate.token_count("x", tokens)
    if not normalised_channels <= channels <= _MAX_CHANNELS:
        raise ValueError(
            f"x: expected from 2 * key_heads * head_size = {normalised_channels} to "
            f"{_MAX_CHANNELS} channels, got {channels}"
        )
    checks.shape("weight", weight, "C,W", (channels, taps))
    if not 1 <= taps <= Conv.most_taps:
        raise ValueError(f"weight: expected from 1 to {Conv.most_taps} taps, got {taps}")
    if batch:
        size = checks.rank("history", history, "P,C,W-1")[0]
        checks.shape("history", history, "P,C,W-1", (size, channels, taps - 1))
        pool.check_slots("history", history, layouts.get("slots"), batch[0])
    else:
        checks.shape("history", history, "C,W-1", (channels, taps - 1))
        checks.not_broadcast("history", history)
        if "slots" in layouts:
            raise ValueError("slots: expected None for one sequence, x [T,C], got an array")
    if out := layouts.get("out"):
        checks.output("out", out, x.dtype, "B,T,C" if batch else "T,C", x.shape)


@cached_plan
def _plan(named: NamedLayouts, key_heads: int, head_size: int, eps: float) -> Plan:
    layouts = dict(named)
    device = checks.common_device(layouts)
    _check(layouts, 2 * key_heads * head_size)
    result = layouts.setdefault("out", dense_layout(device, layouts["x"].shape, layouts["x"].dtype))
    return Plan.of(device, {"out": result}, lambda _: _script(layouts, key_heads, head_size, eps))


def _dense(history: Layout) -> bool:
    (size, channels, length), itemsize = history.shape, history.dtype.itemsize
    by_slot, by_channel, by_token = history.strides
    joined = history.view((size, channels * length), (by_slot, itemsize))
    return (
        by_channel == length * itemsize
        and (length < 2 or by_token == itemsize)
        and joined.holds_quads
    )


def _script(layouts: Mapping[str, Layout], key_heads: int, head_size: int, eps: float) -> Script:
    arrays, script = refs(layouts), Script()
    x, out, history = (arrays[name].ranked(3) for name in ("x", "out", "history"))
    (batch, tokens, channels), weight = x.shape, layouts["weight"]
    whole = head_size % 4 == 0 and x.layout.holds_quads and out.layout.holds_quads
    types = x.layout.dtype, weight.dtype, history.layout.dtype
    config = Conv(*types, weight.shape[1], head_size, whole, whole and _dense(history.layout))
    runs = ceil_div(tokens, config.run_tokens)
    across = ceil_div(ceil_div(channels, head_size) * config.row_lanes, config.threads)
    script.launch(
        config,
        batch * runs * across,
        *(x, out, arrays["weight"], history, *pool.slot_fields(arrays["slots"], history.layout)),
        *(tokens, channels, 2 * key_heads, config.run_tokens, runs, across, struct.pack("=f", eps)),
    )
    return script
