"""Runs a suite by name and wraps its rows in a report."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any

from dragonrt.bench import bdh, decode, dragon, gdn, graph, kda, layer, lowbit
from dragonrt.bench.machine import choose_machine
from dragonrt.bench.report import Report
from dragonrt.bench.timing import LOWEST, Settings
from dragonrt.bench.workload import Progress, Suite
from dragonrt.runtime import arch as architectures
from dragonrt.runtime import checks

_SUITES: dict[str, Callable[..., Suite]] = {
    "gdn": gdn.suite,
    "layer": layer.suite,
    "kda": kda.suite,
    "bdh": bdh.suite,
    "recurrent": dragon.attention_suite,
    "decode": decode.suite,
    "rwkv8": dragon.rwkv8_suite,
    "lowbit": lowbit.suite,
    "graph": graph.suite,
}
_GPU_DEFAULTS = {
    "graph": {"warmup": 1, "samples": 5, "iters": 200},
    "lowbit": {"warmup": 5, "samples": 5, "iters": 20},
}
_VARIABLES = {"lowbit": {"warmup": "LOW_BIT_BENCH_WARMUP", "samples": "LOW_BIT_BENCH_SAMPLES"}}
_PROFILE_VARIABLE = "BURN_DRAGON_BENCH_PROFILE"
SUITES = tuple(_SUITES)
NEED_A_GPU = ("graph",)
CPU_SECONDS = 120.0


def run(
    suite: str,
    *,
    device: str = "auto",
    arch: str | None = None,
    warmup: int | None = None,
    samples: int | None = None,
    iters: int | None = None,
    seed: int = 0,
    cpu_seconds: float = CPU_SECONDS,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Checks and times one suite, as `dragonrt bench SUITE` does.

    Args:
        device: "auto", "cuda" or "cpu". Without a usable GPU, "auto" times the NumPy code.
        warmup, samples, iters: samples thrown away, samples kept, and calls a sample.
        cpu_seconds: on the CPU, rows are left out that would take the run past this.
        progress: called with (what is next, steps done, steps in all).
        options: `lengths` for "gdn", "layer" and "kda", `profile` for "lowbit" and "rwkv8".
    """
    checks.one_of("suite", suite, SUITES)
    cpu_seconds = checks.finite_number("cpu_seconds", cpu_seconds)
    for name in options:
        checks.one_of("option", name, list(inspect.signature(_SUITES[suite]).parameters)[1:])
    if suite in NEED_A_GPU:
        checks.one_of(f"device for the {suite} suite", device, ("auto", "cuda"))
        device = "cuda"
    if suite == "rwkv8" and "profile" not in options:
        options |= _profile_from_environment()
    with architectures.forced(arch):
        chosen = _settings_from_environment(suite) | Settings.given(warmup, samples, iters, seed)
        machine = choose_machine(device, chosen, _GPU_DEFAULTS.get(suite, {}), cpu_seconds)
        planned = _SUITES[suite](machine, **options)
        if shortage := machine.shortage(planned.needed_bytes):
            raise ValueError(f"this run is too large: {shortage}. Choose a smaller size")
        before = machine.pool_bytes()
        rows = planned.measure(progress or (lambda *_: None))
        return Report(
            suite=suite,
            device=machine.describe(),
            settings={**dataclasses.asdict(machine.settings), **planned.settings},
            memory={"before": before, "after": machine.pool_bytes()},
            rows=rows,
        )


def check_environment() -> None:
    """Raises now what a later suite would, for a run of several."""
    _profile_from_environment()
    for suite in _VARIABLES:
        _settings_from_environment(suite)


def _profile_from_environment() -> dict[str, str]:
    if not (profile := os.environ.get(_PROFILE_VARIABLE, "").strip()):
        return {}
    checks.one_of(_PROFILE_VARIABLE, profile, list(dragon.RWKV8_SHAPES))
    return {"profile": profile}


def _settings_from_environment(suite: str) -> dict[str, int]:
    settings = {}
    for setting, variable in _VARIABLES.get(suite, {}).items():
        if text := os.environ.get(variable, "").strip():
            if not text.isdecimal() or int(text) < LOWEST[setting]:
                raise ValueError(
                    f"{variable}: expected a whole number from {LOWEST[setting]} on, got {text!r}"
                )
            settings[setting] = int(text)
    return settings
