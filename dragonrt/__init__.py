"""GPU kernels for recurrent language models, compiled at run time."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dragonrt import bench as bench
    from dragonrt import lowbit as lowbit
    from dragonrt.ops.bdh.layer import BDHLayer as BDHLayer
    from dragonrt.ops.gdn.backward.gradients import (
        gated_delta_rule_backward as gated_delta_rule_backward,
    )
    from dragonrt.ops.gdn.delta_rule import gated_delta_rule as gated_delta_rule
    from dragonrt.ops.gdn.layer.delta_layer import DeltaLayer as DeltaLayer
    from dragonrt.ops.gdn.pool.state_pool import StatePool as StatePool
    from dragonrt.ops.gdn.recurrence import gdn_recurrence as gdn_recurrence
    from dragonrt.ops.gdn.serving.conv import gdn_conv as gdn_conv
    from dragonrt.ops.gdn.serving.gates import gdn_gates as gdn_gates
    from dragonrt.ops.gdn.serving.step import gated_delta_rule_step as gated_delta_rule_step
    from dragonrt.ops.matmul.plan import MatmulPlan as MatmulPlan
    from dragonrt.ops.recurrent.attention import recurrent_attention as recurrent_attention
    from dragonrt.ops.recurrent.attention import (
        recurrent_attention_backward as recurrent_attention_backward,
    )
    from dragonrt.ops.rwkv8.recurrence import rwkv8 as rwkv8
    from dragonrt.ops.rwkv8.recurrence import rwkv8_backward as rwkv8_backward
    from dragonrt.runtime.arch import Arch as Arch
    from dragonrt.runtime.arch import arch as arch
    from dragonrt.runtime.errors import CompileError as CompileError
    from dragonrt.runtime.errors import GpuUnavailableError as GpuUnavailableError
    from dragonrt.runtime.graph import Graph as Graph
    from dragonrt.runtime.graph import capture as capture
    from dragonrt.runtime.module import compile as compile

__version__ = "0.1.0"

# Imported on first use, so that `dragonrt --help` does not wait for NumPy.
_EXPORTS = {
    "Arch": "runtime.arch",
    "BDHLayer": "ops.bdh.layer",
    "CompileError": "runtime.errors",
    "DeltaLayer": "ops.gdn.layer.delta_layer",
    "GpuUnavailableError": "runtime.errors",
    "Graph": "runtime.graph",
    "MatmulPlan": "ops.matmul.plan",
    "StatePool": "ops.gdn.pool.state_pool",
    "arch": "runtime.arch",
    "capture": "runtime.graph",
    "compile": "runtime.module",
    "gated_delta_rule": "ops.gdn.delta_rule",
    "gated_delta_rule_backward": "ops.gdn.backward.gradients",
    "gated_delta_rule_step": "ops.gdn.serving.step",
    "gdn_conv": "ops.gdn.serving.conv",
    "gdn_gates": "ops.gdn.serving.gates",
    "gdn_recurrence": "ops.gdn.recurrence",
    "recurrent_attention": "ops.recurrent.attention",
    "recurrent_attention_backward": "ops.recurrent.attention",
    "rwkv8": "ops.rwkv8.recurrence",
    "rwkv8_backward": "ops.rwkv8.recurrence",
}
_SUBPACKAGES = ("bench", "lowbit")

__all__ = [*_EXPORTS, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
