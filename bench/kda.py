"""The delta rule with a decay for each channel, beside FLA's and cuDNN's."""

import functools

import dragonrt
from bench import layer, peers
from bench.measurement import (
    Measurement,
    against_fastest,
    memory_floor,
    microseconds,
    nearest_to_limit,
    worst_error,
)
from dragonrt.bench.machine import Gpu
from dragonrt.inputs import kda
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_backward import BackwardInputs, gradient_limits
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.arch import forced
from dragonrt.runtime.dtypes import BFLOAT16

_TOKENS = 8192  # one set of inputs is several times L2

training = functools.partial(layer.training, tokens=_TOKENS, model="Kimi")
peak_memory = functools.partial(layer.peak_memory, tokens=_TOKENS, model="Kimi")
first_call = functools.partial(layer.first_call, model="Kimi")


def _inputs(gpu: Gpu, heads: int, gate: str, alike: bool = False) -> BackwardInputs:
    """With `alike`, a head's channels decay alike, which lets cuDNN split the sequence."""
    x = kda.random(gpu.xp, _TOKENS, BFLOAT16, gate, heads)
    if alike:
        x.g[..., 1:] = x.g[..., :1]
    return x


def _describe(heads: int, gate: str, normalize: bool = False, arch: str | None = None) -> str:
    case = f"{heads} heads, {gate} decay" + ", `normalize_qk`" * normalize
    return case + (f", rendered for {arch}" if arch else "")


def _forward(x: BackwardInputs, normalize: bool = False) -> peers.Call:
    options = {"initial_state": x.initial_state, "normalize_qk": normalize}
    return lambda _: dragonrt.gated_delta_rule(*x[:5], **options)


def _accuracy(x: BackwardInputs, normalize: bool = False) -> tuple[float, float]:
    exact = kda.of_forward(x).expected(normalize_qk=normalize).values()
    return worst_error(_forward(x, normalize)(0), exact), error_limit(BFLOAT16)  # type: ignore[arg-type]


def forward(
    gpu: Gpu,
    heads: int,
    gate: str,
    normalize: bool = False,
    alike: bool = False,
    arch: str | None = None,
) -> Measurement:
    x = _inputs(gpu, heads, gate, alike)
    with forced(arch):
        accuracy, ours = _accuracy(x, normalize), microseconds(gpu, _forward(x, normalize))
    function = functools.partial(peers.fla_kda, use_qk_l2norm_in_kernel=normalize)
    times = {"FLA": peers.kernel_microseconds(peers.forward_pass(function, x), gpu.settings)}
    if not normalize:
        peer = peers.forward_pass(*peers.cudnn(x))
        times["cuDNN"] = 1e3 * peers.replayed(lambda _: peer(), gpu.settings).ms
    case = f"Forward, {_describe(heads, gate, normalize, arch)}" + ", channels alike" * alike
    return against_fastest(case, ours, times, *accuracy)


def weak_decay(gpu: Gpu, heads: int) -> Measurement:
    weak, moderate = (_inputs(gpu, heads, x) for x in ("weak", "moderate"))
    ours, usual = (microseconds(gpu, _forward(x)) for x in (weak, moderate))
    case = f"Forward, {_describe(heads, 'weak')}"
    return Measurement(case, "us", ours, "moderate decay", usual, *_accuracy(weak))


def backward(gpu: Gpu, heads: int, gate: str, against: str, arch: str | None = None) -> Measurement:
    x = _inputs(gpu, heads, gate)
    with forced(arch):
        limits = gradient_limits(BFLOAT16).values()
        accuracy = nearest_to_limit(zip(x.call(), x.expected(), limits, strict=True))
        ours = microseconds(gpu, lambda _: x.call())
    peer = peers.cudnn(x) if against == "cuDNN" else (peers.fla_kda, x)
    theirs = peers.kernel_microseconds(peers.backward_pass(*peer), gpu.settings)
    case = f"Backward, {_describe(heads, gate, arch=arch)}"
    return Measurement(case, "us", ours, against, theirs, *accuracy)


def step(gpu: Gpu, batch: int) -> Measurement:
    """The pool is several times L2."""
    generator = Generator(gpu.xp, 0, kda.HEADS, kda.HEADS, by_channel=True)
    x, slots = generator.delta_rule(batch, 1, BFLOAT16), gpu.xp.arange(batch)
    exact = x.expected()["output"]
    error = worst_error([dragonrt.gated_delta_rule_step(*x, slots=slots)], [exact])
    ours = microseconds(gpu, lambda _: dragonrt.gated_delta_rule_step(*x, slots=slots))
    floor = memory_floor(gpu, sum(y.nbytes for y in (*x, x.v, x.state)))
    case = f"`gated_delta_rule_step`, B = {batch}, float32 pool"
    return Measurement(case, "us", ours, "memory floor", floor, error, error_limit(BFLOAT16))
