import csv
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import dragonrt
from dragonrt import check as checking
from dragonrt import cli
from dragonrt.bench import Report, gdn, suites
from dragonrt.ops import catalog
from dragonrt.runtime.arch import Arch
from tests.executor import Executor


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return run


def test_python_dash_m():
    printed = subprocess.check_output([sys.executable, "-m", "dragonrt", "--version"], text=True)
    assert printed == f"dragonrt {dragonrt.__version__}\n"


@pytest.mark.parametrize("arguments", ["--help", "--version", "bench gdn --help"])
def test_help_waits_for_no_large_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "dragonrt", *arguments.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "dragonrt.cli" in imported
    assert not imported & {"cuda", "cupy", "jinja2", "matplotlib", "numpy", "rich", "torch"}


def test_arch_without_a_driver(run, no_driver):
    code, out, _ = run("arch", "--arch", "sm_90a")
    assert (code, out.splitlines()[0]) == (0, "compute_90")
    assert "Install the driver" in out
    facts = json.loads(run("arch", "--arch", "80", "--format", "json")[1])
    assert (facts["arch"], facts["source"], facts["card"]) == ("compute_80", "--arch", None)
    assert facts["features"] == {"dp4a": True, "mma": True, "wgmma": False, "tma": False}
    call = "gated_delta_rule, gdn_recurrence: 16-bit, head size 128"
    assert facts["kernels"][call] == "chunk_mma_prepare, chunk_mma_scan"
    assert re.search(f"{call} +chunk_mma\n", out)


def test_bench_falls_back_to_the_cpu_and_says_why(run, no_driver, tmp_path):
    code, out, err = run("bench", "gdn", 2, "--format", "json", "--output-dir", tmp_path)
    assert (code, json.loads(out)["device"]["kind"]) == (0, "cpu")
    assert "on the CPU: no NVIDIA driver" in err
    assert "[3/4] gated_delta_rule 1x2" in err
    assert json.loads((tmp_path / "report.json").read_text()) == json.loads(out)


def test_bench_lists_errors_only_when_asked_and_in_its_files(run, tmp_path):
    command = "bench", "gdn", 2, "--device", "cpu"
    error = re.compile(r"\d\.\de-\d\d")
    brief, verbose = run(*command, "--output-dir", tmp_path)[1], run(*command, "--verbose")[1]
    assert "Every result is within its error limit" in brief
    assert not error.search(brief)
    assert "initial_state" in verbose
    assert error.findall(verbose) == error.findall((tmp_path / "summary.md").read_text())


@pytest.mark.parametrize(
    "command", [("bench", "gdn", "--device", "cuda"), ("bench", "graph"), ("check",)]
)
def test_commands_that_need_a_gpu_name_the_fix(run, no_driver, command):
    code, out, err = run(*command)
    assert (code, out) == (1, "")
    assert err.startswith("Error: no NVIDIA driver")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bench", "gdn", 0), "expected positive token counts, got [0]"),
        (("bench", "gdn", "many"), "Invalid value"),
        (("bench", "gdn", 10**9), "GB of memory"),
        (("bench", "gdn", "--samples", 0), "--samples"),
        (("bench", "gdn", "--output-dir", f"{__file__}/below"), "--output-dir"),
        (("bench", "gdn", "--plot", "times.txt"), "--plot's suffix: expected '.png', '.svg'"),
        (("bench", "all", "--plot", f"{__file__}/below.png"), "--plot: cannot write"),
        (("bench", "nothing"), "No such command"),
        (("arch", "--arch", "ampere"), "--arch: expected a compute capability"),
        (("compile", "--arch", 80, "--kernel", "nothing"), "kernel for compute_80: expected"),
    ],
)
def test_wrong_usage_exits_2(run, arguments, message):
    code, out, err = run(*arguments)
    assert (code, out) == (2, "")
    assert message in err
    assert err.startswith(("Error: ", "Usage: "))  # nothing ran, and no notice came first


@pytest.mark.parametrize(("suite", "file"), [("gdn", "report.json"), ("all", "rwkv8/summary.csv")])
def test_a_report_that_cannot_be_saved_is_not_measured(run, tmp_path, suite, file):
    (tmp_path / file).mkdir(parents=True)
    code, out, err = run("bench", suite, "--output-dir", tmp_path)
    assert (code, out) == (2, "")
    assert err.startswith(f"Error: --output-dir: cannot write {tmp_path / file}")


def test_bench_all_says_what_it_left_out(run, no_driver, monkeypatch):
    monkeypatch.setattr(suites, "CPU_SECONDS", 0)
    code, out, err = run("bench", "all", "--format", "json")
    ran = [report["suite"] for report in json.loads(out)]
    assert (code, ran) == (
        0,
        ["gdn", "layer", "kda", "bdh", "recurrent", "decode", "rwkv8", "lowbit"],
    )
    assert "Leaving out the graph suite" in err
    assert err.count("Timing the NumPy implementations") == 1


def test_bench_all_writes_one_of_each_file(run, monkeypatch, tmp_path):
    monkeypatch.setattr(suites, "CPU_SECONDS", 0)
    folder = tmp_path / "new"
    options = "--format", "csv", "--output-dir", folder, "--plot", folder / "all.svg"
    code, out, _ = run("bench", "all", "--device", "cpu", *options)
    ran = ["gdn", "layer", "kda", "bdh", "recurrent", "decode", "rwkv8", "lowbit"]
    assert (code, (folder / "summary.csv").read_text()) == (0, out)
    assert {row["suite"] for row in csv.DictReader(out.splitlines())} == set(ran)
    each = [Report.load(folder / suite).to_dict() for suite in ran]
    assert json.loads((folder / "report.json").read_text()) == each
    picture = (folder / "all.svg").read_text()
    assert [suite for suite in ran if f"dragonrt bench {suite}" not in picture] == []
    with pytest.raises(ValueError, match="got a list"):
        Report.load(folder)


def test_bench_all_checks_the_variables_first(run, monkeypatch):
    monkeypatch.setenv("LOW_BIT_BENCH_SAMPLES", "0")
    message = "Error: LOW_BIT_BENCH_SAMPLES: expected a whole number from 1 on, got '0'\n"
    assert run("bench", "all") == (2, "", message)


def test_a_plot_without_matplotlib_names_the_extra_before_the_run(tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; from dragonrt.cli import main; main()"
    command = [sys.executable, "-c", script, "bench", "gdn", "2", "--plot", tmp_path / "gdn.png"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert re.fullmatch(r"Error: --plot: a plot needs matplotlib.*\[plot\].*\n", ended.stderr)


def test_bench_lowbit_reads_its_variables(run, monkeypatch):
    monkeypatch.setenv("LOW_BIT_BENCH_WARMUP", "3")
    monkeypatch.setenv("LOW_BIT_BENCH_SAMPLES", "9")
    code, out, _ = run("bench", "lowbit", "--device", "cpu", "--samples", 1, "--format", "json")
    report = json.loads(out)
    assert (code, report["settings"]["warmup"], report["settings"]["samples"]) == (0, 3, 1)
    assert [row["passed"] for row in report["rows"]] == [True] * 13
    monkeypatch.setenv("LOW_BIT_BENCH_WARMUP", "many")
    assert "LOW_BIT_BENCH_WARMUP: expected a whole number" in run("bench", "lowbit")[2]


def test_bench_rwkv8_takes_its_profile_from_the_option_before_the_variable(run, monkeypatch):
    monkeypatch.setenv("BURN_DRAGON_BENCH_PROFILE", "huge")
    assert "BURN_DRAGON_BENCH_PROFILE: expected" in run("bench", "rwkv8")[2]
    code, out, _ = run(
        "bench", "rwkv8", "--device", "cpu", "--profile", "compact", "--format", "json"
    )
    forward, backward = json.loads(out)["rows"]
    assert (code, forward["case"], forward["passed"]) == (0, "B1 H2 T16 L16 E32", True)
    assert list(forward["errors"]) == ["context", "rho", "rho_norm"]
    assert backward["errors"]["decay"]["limit"] > backward["errors"]["query"]["limit"]


def test_a_result_outside_its_limit_exits_1(run, monkeypatch, tmp_path):
    monkeypatch.setattr(gdn, "error_limit", lambda *_: 1e-12)
    code, out, err = run("bench", "gdn", 2, "--device", "cpu", "--plot", tmp_path / "gdn.svg")
    assert code == 1
    assert "FAILED" in out
    assert "FAILED" in (tmp_path / "gdn.svg").read_text()
    assert "T=2 chunk_form: state is outside its error limit of 1e-12, at " in err


def test_compile_lists_resources_and_prints_a_source(run, needs_nvrtc):
    code, out, _ = run("compile", "--arch", 75, 120, "--kernel", "gather", "--format", "json")
    rows = json.loads(out)
    assert (code, {row["arch"] for row in rows}) == (0, {"compute_75", "compute_120"})
    assert all(row["registers"] > 0 and row["shared_bytes"] == 16512 for row in rows)
    assert "using Element = BFloat16;" in run("compile", "--arch", 90, "--source", "chunk_mma")[1]


def check_on(executor, monkeypatch):
    transfer = checking.Transfer(executor.array, np.array)
    monkeypatch.setattr(cli.check, "_transfer", lambda: transfer)


@pytest.mark.more
def test_check_runs_every_kernel(run, compiler, monkeypatch):
    executor = Executor(compiler)
    executor.sm_count = 16  # enough to split a sequence
    check_on(executor, monkeypatch)
    code, out, _ = run("check", "--arch", 90, "--format", "json")
    assert (code, {row["passed"] for row in json.loads(out)["checks"]}) == (0, {True})
    assert {name for name, _ in executor.launched} == {x.name for x in catalog.kernels(Arch(90))}


def test_check_exits_1_on_a_miss(run, executor, monkeypatch):
    check_on(executor, monkeypatch)
    miss = checking.Check("kernel", "case", 0.1, lambda _: [(np.ones(1), np.full(1, 2.0))])
    monkeypatch.setattr(checking, "checks", lambda _: [miss])
    code, out, _ = run("check")
    assert code == 1
    assert "5.0e-01" in out
    assert "FAILED" in out


@pytest.mark.gpu
def test_check_on_the_gpu(run):
    code, out, _ = run("check")
    assert code == 0, out
