"""`dragonrt.gdn_gates`: from logits to the delta rule's g and beta."""

from collections.abc import Mapping
from typing import NamedTuple

from dragonrt.ops import checks
from dragonrt.ops.call import NamedLayouts, Plan, layouts_of, take
from dragonrt.ops.flat import Flat
from dragonrt.ops.gdn.serving.configs import Gates
from dragonrt.ops.host import working_type
from dragonrt.ops.script import Pointer, Script, any_floats, refs, wide
from dragonrt.ops.sizes import ceil_div
from dragonrt.reference import gdn_serving as reference
from dragonrt.runtime.arrays import Array, Layout, dense_layout
from dragonrt.runtime.device import Stream, cached_plan


class GatesResult(NamedTuple):
    g: Array
    beta: Array


def gdn_gates(
    a: Array, b: Array, a_log: Array, dt_bias: Array, *, stream: Stream = None
) -> GatesResult:
    """g = -exp(a_log) softplus(a + dt_bias) and beta = sigmoid(b), both float32 and shaped like a.

    a and b are [...,Hv], and a_log and dt_bias [Hv], each of any float type.
    """
    tensors = take({"a": a, "b": b, "a_log": a_log, "dt_bias": dt_bias})
    return GatesResult(*_plan(layouts_of(tensors)).execute(tensors, stream, _on_host))


@cached_plan
def _plan(named: NamedLayouts) -> Plan:
    layouts = dict(named)
    device, shape = checks.common_device(layouts), layouts["a"].shape
    if not shape:
        raise ValueError("a: expected shape [...,Hv], got []")
    for name, layout in named:
        checks.floating(name, layout)
    checks.shape("b", layouts["b"], "...,Hv", shape)
    for name in ("a_log", "dt_bias"):
        checks.shape(name, layouts[name], "Hv", shape[-1:])
    result = dense_layout(device, shape, working_type(layouts["a"]))
    results = dict.fromkeys(GatesResult._fields, result)
    return Plan.of(device, results, lambda _: _script(layouts | results))


def _script(layouts: Mapping[str, Layout]) -> Script:
    x, script = refs(layouts), Script()
    a, b = (Flat(name, layouts[name]) for name in "ab")
    config = Gates(layouts["a"].dtype, layouts["b"].dtype, a.dense and b.dense)
    script.launch(
        config,
        ceil_div(a.count, config.threads),
        *(Pointer(x["a"]), a.axes, Pointer(x["b"]), b.axes, Pointer(x["g"]), Pointer(x["beta"])),
        *(*any_floats(x["a_log"]), *any_floats(x["dt_bias"]), wide(x["a"].shape[-1])),
    )
    return script


def _on_host(arrays: Mapping[str, Array]) -> tuple[Array, Array]:
    return reference.gates(**arrays)
