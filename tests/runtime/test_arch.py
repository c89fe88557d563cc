import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.dragon import RWKV8, Shape
from dragonrt.ops import catalog
from dragonrt.reference.accuracy import errors
from dragonrt.runtime import arch, driver, nvrtc
from dragonrt.runtime.dtypes import BFLOAT16
from tests.executor import Executor
from tests.markdown import rendered_tables
from tests.ops.gdn.cases import FLOAT32, inputs

A100 = driver.Card("A100", 80, 108, 1_410_000_000, 40 << 20, 163 << 10)


@pytest.mark.parametrize("spelling", [90, "90", "9.0", "sm_90", "SM_90A", " Compute_90 "])
def test_spellings(spelling):
    assert str(arch.parse(spelling)) == "compute_90"


def test_three_digits():
    assert [arch.parse(x).number for x in ("100", "10.0", "sm_120a", "12.1")] == [
        100,
        100,
        120,
        121,
    ]


@pytest.mark.parametrize("spelling", ["hopper", "9", "sm_", "52", "9.0.1", ""])
def test_bad_spellings_name_their_source(spelling):
    with pytest.raises(ValueError, match="DRAGONRT_ARCH: expected a compute capability"):
        arch.parse(spelling, "DRAGONRT_ARCH")


def test_each_source_goes_before_the_next(no_driver, monkeypatch):
    def found():
        return dragonrt.arch().number, dragonrt.arch().source

    for version, oldest in ((None, 75), ((13, 0), 75), ((12, 9), 61)):
        monkeypatch.setattr(nvrtc, "version", lambda version=version: version)
        assert found() == (oldest, "default")
    monkeypatch.setattr(driver, "capability_from_nvidia_smi", lambda _: "8.6")
    assert found() == (86, "nvidia-smi")
    monkeypatch.setattr(driver, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "card", lambda _: A100)
    assert found() == (80, "driver")
    monkeypatch.setenv("DRAGONRT_ARCH", " ")
    monkeypatch.setenv("LOW_BIT_CUDA_NVRTC_ARCH", "sm_70")
    assert found() == (70, "LOW_BIT_CUDA_NVRTC_ARCH")
    monkeypatch.setenv("DRAGONRT_ARCH", "8.9")
    assert found() == (89, "DRAGONRT_ARCH")
    with arch.forced("90"):
        assert found() == (90, "--arch")


@pytest.mark.parametrize(("answer", "capability"), [("8.6", "8.6"), ("No devices", None)])
def test_nvidia_smi(tmp_path, monkeypatch, answer, capability):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho {answer}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert driver.capability_from_nvidia_smi(0) == capability


def test_only_hopper_has_wgmma_and_only_hopper_runs_it():
    assert [n for n in (75, 80, 90, 100, 120) if arch.Arch(n).features["wgmma"]] == [90]
    assert [n for n in (75, 80, 90, 100, 120) if arch.Arch(n).runs_on(100)] == [75, 80, 100]


def test_a_notebook_shows_a_table():
    (table,) = rendered_tables(arch.Arch(80, "driver")._repr_markdown_())
    assert table == [
        ["architecture", "source", "dp4a", "mma", "wgmma", "tma", "shared memory a block"],
        ["compute_80", "driver", "yes", "yes", "no", "no", "163 KB"],
    ]


def test_a_change_of_architecture_reaches_a_cached_call(compiler, monkeypatch):
    executor = Executor(compiler)
    arrays = [executor.array(x) for x in inputs(FLOAT32, 1)[:5]]
    monkeypatch.delenv("DRAGONRT_ARCH", raising=False)
    dragonrt.gated_delta_rule(*arrays)
    monkeypatch.setenv("DRAGONRT_ARCH", "100")
    with pytest.raises(ValueError, match=r"compute_100 \(from DRAGONRT_ARCH\) cannot run on"):
        dragonrt.gated_delta_rule(*arrays)


@pytest.mark.parametrize(
    ("chosen", "card", "kilobytes"),
    [(80, 86, 99), (87, 89, 99), (80, 120, 99), (100, 120, 99), (70, 75, 64), (80, 90, 163)],
)
def test_a_chosen_architecture_keeps_to_the_cards_shared_memory(
    no_driver, monkeypatch, chosen, card, kilobytes
):
    monkeypatch.setenv("DRAGONRT_ARCH", str(chosen))
    monkeypatch.setattr(driver, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "card", lambda _: driver.Card("card", card, 1, 1, 1, 1))
    fitted = Executor(None, card).arch
    assert dragonrt.arch() == fitted
    assert (fitted.number, fitted.shared_bytes) == (chosen, kilobytes << 10)
    assert max(config.shared_bytes for config in catalog.kernels(fitted)) <= kilobytes << 10


@pytest.mark.more
def test_rwkv8_for_80_on_a_card_with_99_kilobytes(compiler, monkeypatch):
    monkeypatch.setenv("DRAGONRT_ARCH", "80")
    executor = Executor(compiler, 86)
    x = RWKV8.random(np, Shape(1, 1, 20, 64, 256, BFLOAT16))
    results = RWKV8.call({name: executor.array(array) for name, array in x.items()}, True)
    for name, expected in RWKV8.in_arrays(x, True).items():
        error = errors(np.array(results[name]), expected).relative_l2
        assert error <= RWKV8.limits(BFLOAT16, True)[name]
    assert (
        max(kernel.shared_bytes for kernel in executor.kernels(executor.arch).values()) <= 99 << 10
    )
