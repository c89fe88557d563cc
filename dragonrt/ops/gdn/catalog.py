"""The GDN kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dragonrt.ops.gdn import choose, delta_rule, recurrence
from dragonrt.ops.gdn.backward import arguments as backward
from dragonrt.ops.gdn.backward.gradients import DELTA_RULE_BACKWARD
from dragonrt.ops.gdn.serving import conv, gates, step, step_kernel
from dragonrt.runtime.arch import Target
from dragonrt.runtime.declaration import NoOptions
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from dragonrt.runtime.layout import Layout, Scalar, dense
from dragonrt.runtime.script import Script

_EPS = Scalar("eps")


class Example(NamedTuple):
    element: DType
    key_size: int = 128
    value_size: int = 128
    normalize: bool = False  # and beta has the type of the rows
    heads: int = 48
    tokens: int = 64
    by_channel: bool = False

    def arrays(self) -> dict[str, Layout]:
        rows = 1, self.tokens, self.heads
        q, k = (dense(name, (*rows, self.key_size), self.element) for name in "qk")
        v = dense("v", (*rows, self.value_size), self.element)
        g = dense("g", q.shape if self.by_channel else rows, FLOAT32)
        beta = dense("beta", rows, self.element if self.normalize else FLOAT32)
        return {"q": q, "k": k, "v": v, "g": g, "beta": beta}


_EXAMPLES = (
    Example(BFLOAT16),
    Example(FLOAT32),
    Example(FLOAT16, normalize=True),
    Example(BFLOAT16, 256, 256, normalize=True),
)


def _misaligned(x: Layout) -> Layout:
    return x.view(x.shape, x.strides, x.dtype.itemsize)


def forward_script(target: Target, x: Example, **more: Any) -> Script:
    """`more` has options, and arrays to add or to replace."""
    arrays = {name: more.pop(name) for name in list(more) if isinstance(more[name], Layout)}
    options = delta_rule.Options(normalize_qk=x.normalize, **more)
    return delta_rule.DELTA_RULE.script(target, options, **x.arrays() | arrays)


def backward_script(
    target: Target, x: Example, algorithm: str = "auto", split: bool = False
) -> Script:
    options = backward.Options(algorithm=algorithm, normalize_qk=x.normalize, split_sequence=split)
    arrays = x.arrays()
    return DELTA_RULE_BACKWARD.script(target, options, **arrays, grad_output=arrays["v"])


def _forwards(target: Target) -> Iterator[Script]:
    plain, wide = _EXAMPLES[:2]
    for algorithm in choose.ALGORITHMS:
        for x in _EXAMPLES:
            if not choose.obstacle(algorithm, target.arch, x.element, "fast", x[1:3]):
                yield forward_script(target, x, algorithm=algorithm, precision="fast")
    yield forward_script(target, plain, cu_seqlens=dense("cu_seqlens", (2,), INT32))
    if target.arch.features["mma"]:
        for sizes in (64, 64), (96, 192), (45, 70):
            yield forward_script(target, Example(BFLOAT16, *sizes))
    if target.arch.features["wgmma"]:
        for by_channel in False, True:
            long = plain._replace(heads=4, tokens=2**15, by_channel=by_channel)
            yield forward_script(target, long, split_sequence=True)
            yield backward_script(target, long, split=True)
        yield forward_script(
            target, wide._replace(normalize=True), q=_misaligned(wide.arrays()["q"])
        )


def _recurrence(
    target: Target, element: DType, gamma: DType, aligned: bool, **options: str
) -> Script:
    z, gate = dense("z", (64, 48, 128), element), dense("g", (64, 48), FLOAT32)
    return recurrence.RECURRENCE.script(
        target,
        recurrence.Options(**options),
        state=dense("state", (128, 48, 128), FLOAT32),
        h=dense("h", (64, 80 * 128), element),
        g=gate,
        beta=gate,
        z=z if aligned else _misaligned(z),
        gamma=dense("gamma", (128,), gamma),
        eps=_EPS,
    )


def _step(
    target: Target, x: Example, pool: DType, layout: str, aligned: bool, fused: bool
) -> Script:
    arrays = x._replace(tokens=1).arrays()
    arrays["state"] = dense("state", (1, x.heads, x.key_size, x.value_size), pool)
    if not aligned:
        arrays |= {name: _misaligned(arrays[name]) for name in ("q", "state")}
    if fused:
        by_head, gamma = dense("a", (x.heads,), FLOAT32), dense("gamma", (x.value_size,), FLOAT32)
        dt_bias = dense("dt_bias", arrays["g"].shape[2:], FLOAT32)
        arrays |= {"a_log": by_head, "dt_bias": dt_bias, "z": arrays["v"], "gamma": gamma}
    options = step_kernel.Options(state_layout=layout, normalize_qk=x.normalize)
    return step.STEP.script(target, options, **arrays)


def _conv(
    target: Target, element: DType, kept: DType, taps: int, size: int, by_token: bool
) -> Script:
    channels = 4 * size
    history = dense("history", (channels, taps - 1), kept)
    if by_token:
        history = dense("history", (taps - 1, channels), kept).transposed()
    x, weight = dense("x", (64, channels), element), dense("weight", (channels, taps), kept)
    options = conv.Options(key_heads=1, head_size=size)
    return conv.CONV.script(target, options, x=x, weight=weight, history=history, eps=_EPS)


def _gates(target: Target, logits: Layout) -> Script:
    by_head = dense("a_log", logits.shape[-1:], FLOAT32)
    return gates.GATES.script(
        target, NoOptions(), a=logits, b=logits, a_log=by_head, dt_bias=by_head
    )


def _by_channel(target: Target) -> Iterator[Script]:
    plain, wide, normalized, longest = (x._replace(by_channel=True) for x in _EXAMPLES)
    for algorithm in "token_pipe", "token_warp", "token_fast":
        for x in plain, longest:
            yield forward_script(target, x, algorithm=algorithm)
    odd = Example(FLOAT16, 45, 70, by_channel=True)
    for x in plain, plain._replace(normalize=True), odd, longest._replace(element=FLOAT32):
        yield forward_script(target, x)
        yield backward_script(target, x)
    yield _step(target, plain, FLOAT32, "kv", aligned=True, fused=False)
    yield _step(target, normalized, BFLOAT16, "kv", aligned=True, fused=True)
    yield _step(target, wide, FLOAT32, "vk", aligned=False, fused=False)


def scripts(target: Target) -> Iterator[Script]:
    yield from _forwards(target)
    yield from _by_channel(target)
    for x in (*_EXAMPLES[:2], Example(FLOAT16, 45, 70), Example(FLOAT32, 256, 256)):
        yield backward_script(target, x)
    yield backward_script(target, Example(FLOAT32), "chunk_fma")
    yield _recurrence(target, FLOAT32, FLOAT32, True, algorithm="token_fast")
    yield _recurrence(target, BFLOAT16, BFLOAT16, True, gate="silu")
    yield _recurrence(target, FLOAT16, FLOAT32, True)
    if target.arch.features["wgmma"]:
        yield backward_script(target, _EXAMPLES[2])
        yield backward_script(target, Example(FLOAT16))
        yield _recurrence(target, FLOAT32, FLOAT32, True, precision="fast")
        yield _recurrence(target, FLOAT32, BFLOAT16, False, gate="silu")
    yield _step(target, _EXAMPLES[0], FLOAT32, "kv", aligned=True, fused=False)
    yield _step(target, _EXAMPLES[0], BFLOAT16, "kv", aligned=True, fused=False)
    yield _step(target, _EXAMPLES[2], BFLOAT16, "vk", aligned=True, fused=True)
    yield _step(target, _EXAMPLES[3], FLOAT32, "kv", aligned=True, fused=True)
    yield _step(target, _EXAMPLES[1], BFLOAT16, "kv", aligned=False, fused=False)
    yield _conv(target, BFLOAT16, BFLOAT16, taps=4, size=128, by_token=False)
    yield _conv(target, FLOAT32, FLOAT32, taps=4, size=256, by_token=True)
    yield _conv(target, FLOAT16, FLOAT32, taps=3, size=45, by_token=False)
    yield _gates(target, dense("a", (48, 48), BFLOAT16).transposed())
    yield _gates(target, dense("a", (48, 48), FLOAT32))


def choices(target: Target) -> dict[str, str]:
    """What "auto" picks."""
    calls = {
        "16-bit, head size 128": (Example(BFLOAT16), "highest"),
        "16-bit, other head sizes": (Example(BFLOAT16, 64, 64), "highest"),
        'float32 "fast", head size 128': (Example(FLOAT32), "fast"),
        'float32 "highest", head size 128': (Example(FLOAT32), "highest"),
        'float32 "highest", other head sizes': (Example(FLOAT32, 64, 64), "highest"),
    }
    by_channel = {
        "a decay by channel, bfloat16, head size 128": Example(BFLOAT16, by_channel=True),
        "a decay by channel, otherwise": Example(FLOAT16, by_channel=True),
    }
    forwards = {
        f"gated_delta_rule, gdn_recurrence: {name}": forward_script(target, x, precision=precision)
        for name, (x, precision) in calls.items()
    } | {f"gated_delta_rule: {name}": forward_script(target, x) for name, x in by_channel.items()}
    calls |= {name: (x, "highest") for name, x in by_channel.items()}
    backwards = {
        f"gated_delta_rule_backward: {name}": backward_script(target, x)
        for name, (x, precision) in calls.items()
        if precision == "highest"
    }
    return {call: script.kernel_names for call, script in (forwards | backwards).items()} | {
        "gated_delta_rule_step": "step",
        "gdn_conv": "conv",
        "gdn_gates": "gates",
    }
