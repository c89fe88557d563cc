import csv
import json
import re
from pathlib import Path

import pytest

import dragonrt
from dragonrt.bench import Report, decode, dragon, kda, layer, machine
from dragonrt.inputs.dragon import Shape
from dragonrt.inputs.gdn_layer import Geometry
from tests.markdown import rendered_tables

STORED = Path(__file__).with_name("report_schema_1.json")


@pytest.fixture(scope="module")
def report():
    return dragonrt.bench.run("gdn", lengths=[3, 70], device="cpu", samples=2)


def test_rows(report):
    assert [(row["case"], row["variant"]) for row in report.rows] == [
        *((f"T={t}", variant) for t in (3, 70) for variant in ("token_loop", "chunk_form")),
        ("1x3", "forward"),
        ("1x70", "forward"),
        ("1x3", "backward"),
        ("1x70", "backward"),
    ]
    loop, chunk = report.rows[2:4]
    assert chunk["speedup"] == loop["ms"] / chunk["ms"]
    assert chunk["tokens_per_s"] == pytest.approx(70e3 / chunk["ms"])
    assert 0 < chunk["errors"]["state"]["relative_l2"] < chunk["error_limit"] == 2e-5
    assert not report.failures


@pytest.mark.parametrize("format", ["table", "json", "csv", "markdown"])
def test_every_format_says_cpu(report, format):
    assert "CPU" in report.format(format)


def test_saving_and_loading(report, tmp_path):
    report.save(tmp_path / "new")
    assert Report.load(tmp_path / "new") == report
    with (tmp_path / "new" / "summary.csv").open() as file:
        assert [float(row["ms"]) for row in csv.DictReader(file)] == [r["ms"] for r in report.rows]
    assert "| T=70" in (tmp_path / "new" / "summary.md").read_text()


def test_a_stored_report_of_schema_1_opens_whole():
    report = Report.load(STORED)
    assert report.to_dict() == json.loads(STORED.read_text())
    assert "chunk_mma did not run: it needs compute_90" in report.format()


def test_a_report_that_release_0_1_0_saved_opens_whole():
    file = STORED.with_name("report_0.1.0_cpu.json")
    report = Report.load(file)
    assert report.to_dict() == json.loads(file.read_text())
    assert [(row["case"], row["variant"], row["passed"]) for row in report.rows] == [
        ("T=3", "token_loop", True),
        ("T=3", "chunk_form", True),
        ("1x3", "forward", True),
        ("1x3", "backward", True),
    ]
    assert f"{report.rows[0]['ms']:.4g}" in report.format()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_report_saved_in_another_encoding(tmp_path, encoding):
    text = STORED.read_text().replace("HBM3", "HBM3 é").replace("\n", "\r\n")
    (tmp_path / "report.json").write_bytes(text.encode(encoding))
    report = Report.load(tmp_path)
    assert report.device["name"] == "NVIDIA H100 80GB HBM3 é"
    assert report.rows == Report.load(STORED).rows


def _changed(old, new):
    return STORED.read_bytes().replace(old, new, 1)


DAMAGED = {
    "got an empty file": b"",
    "a report, got an empty file": b"\xef\xbb\xbf\r\n",
    "got invalid JSON: .* line 3": STORED.read_bytes()[:24],
    "expected UTF-8, UTF-16 or UTF-32": _changed(b"HBM3", b"\xe9"),
    "the report to be an object, got 3": b"3",
    "the key 'schema' in the report": b"{}",
    "the key 'rows' in the report": _changed(b'"rows"', b'"lines"'),
    "the key 'kind' in device": _changed(b'"kind"', b'"type"'),
    "the key 'arch' in device": _changed(b'"arch"', b'"sm"'),
    "the key 'used_bytes' in memory.before": _changed(b'"used_bytes"', b'"used"'),
    r"the key 'ms' in rows\[0\]": _changed(b'"ms"', b'"time"'),
    "'ms' in .* to be a number or null, got '1'": _changed(b"0.05817919969558716", b'"1"'),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_report_is_refused_by_name(tmp_path, cause):
    (tmp_path / "mine.json").write_bytes(DAMAGED[cause])
    with pytest.raises(ValueError, match=f"mine.json: .*{cause}"):
        Report.load(tmp_path / "mine.json")


def test_a_notebook_shows_tables():
    report = Report.load(STORED)
    _, times, details, errors, *_ = rendered_tables(report._repr_markdown_())
    assert times[1][:2] == ["T=64", "0.05818"]
    assert [line[-1] for line in details] == ["check", "ok", "ok", "ok", "ok", "-"]
    assert errors[:2] == [
        ["rel. L2", "variant", "y", "state"],
        ["T=64", "token_pipe", "1.7e-07", "9.7e-08"],
    ]
    assert "1,284 MB reserved and 0 MB in use after" in report._repr_markdown_()


def test_gdn_opens_with_every_time_by_length(report):
    opening = rendered_tables(report.format("markdown"))[0]
    assert opening[0] == ["ms per call", "type", "variant", "T=3", "T=70"]
    assert [line[2] for line in opening[1:]] == ["token_loop", "chunk_form", "forward", "backward"]
    times = [time for line in opening[1:] for time in line[3:]]
    measured = [report.rows[i]["ms"] for i in (0, 2, 1, 3, 4, 5, 6, 7)]
    assert list(map(float, times)) == pytest.approx(measured, rel=1e-3)
    assert report.format().splitlines()[2].startswith("ms per call")
    assert rendered_tables(Report.load(STORED).format("markdown"))[0][-3:] == [
        ["gdn_recurrence", "float32", "chunk_mma", "-"],
        ["gated_delta_rule", "bfloat16", "forward", "0.0238"],
        ["gated_delta_rule", "bfloat16", "forward, no decay", "0.02365"],
    ]


def test_a_long_time_has_no_exponent():
    report = Report.load(STORED)
    report.rows[0]["ms"] = 12134.2
    assert report.format(verbose=True).count(" 12134 ") == 2
    assert report.format().splitlines()[4].endswith(" 12134")


def test_a_failure_shows_the_errors_of_its_own_operation():
    report = Report.load(STORED)
    report.rows[-1]["passed"] = False
    opening, recurrence, rule = re.split(r"\n\w+: ", report.format())
    assert "FAILED 0.02365" in opening
    assert "1 of 6 checks against float64 FAILED" in opening
    assert (recurrence.count("rel. L2"), rule.count("rel. L2")) == (0, 2)


def test_the_cpu_runs_small_cases_first():
    steps = []
    report = dragonrt.bench.run(
        "gdn", lengths=[9, 2], device="cpu", cpu_seconds=0, progress=lambda *x: steps.append(x)
    )
    assert [done for _, done, _ in steps] == list(range(8))
    assert [step[0].split()[1] for step in steps[:5]] == ["T=2", "T=2", "1x2", "1x2", "T=9"]
    assert [row["case"] for row in report.rows[:4]] == ["T=9", "T=9", "T=2", "T=2"]


def test_another_schema_is_refused(tmp_path):
    (tmp_path / "report.json").write_text('{"schema": 99}')
    with pytest.raises(ValueError, match="got schema 99"):
        Report.load(tmp_path)


def test_the_cpu_leaves_out_what_would_take_too_long():
    report = dragonrt.bench.run("gdn", lengths=[64], device="cpu", cpu_seconds=0)
    assert all(row["ms"] is None and "in a run of 0 s" in row["skipped"] for row in report.rows)


def test_a_fixed_case_that_does_not_fit_is_left_out(monkeypatch):
    monkeypatch.setattr(machine.Cpu, "free_bytes", lambda _: 4 * 10**9)
    monkeypatch.setattr(
        dragon, "ATTENTION_SHAPES", (Shape(1, 1, 9, 8, 8), Shape(9, 9, 9, 10**6, 8))
    )
    rows = dragonrt.bench.run("recurrent", device="cpu").rows
    assert [row.get("passed") for row in rows] == [True, True, None, None, True, None]
    assert "GB of memory, and 4.0 GB are free" in rows[-1]["skipped"]


def test_the_decode_suite(monkeypatch):
    monkeypatch.setattr(decode, "BATCHES", (2,))
    rows = dragonrt.bench.run("decode", device="cpu").rows
    assert [(row["case"], row["passed"]) for row in rows] == [
        ("B=2, float32 pool", True),
        ("B=2, bfloat16 pool", True),
        ("B=2, float32 pool", True),
        ("B=2, bfloat16 pool", True),
        ("B=2, float32 pool, 4 drafts and rewind", True),
    ]


def test_the_layer_suite(monkeypatch):
    monkeypatch.setattr(layer, "GEOMETRY", Geometry(2, 16, 16, 16))
    rows = dragonrt.bench.run("layer", device="cpu", lengths=[30], samples=1).rows
    assert [(row["operation"], row["case"], row["passed"]) for row in rows] == [
        (f"DeltaLayer.{method}", case, True)
        for method in ("forward", "backward")
        for case in ("1x30", "30 packed in 20")
    ]
    assert {"x", "conv_weight", "a_log", "gamma"} < rows[2]["errors"].keys()


def test_the_kda_suite(monkeypatch):
    monkeypatch.setattr(kda, "HEADS", 2)
    rows = dragonrt.bench.run("kda", device="cpu", lengths=[30], samples=1).rows
    assert [(row["operation"], row["case"], row["passed"]) for row in rows] == [
        (operation, "1x30, mixed decay by channel", True)
        for operation in ("gated_delta_rule", "gated_delta_rule_backward")
    ]


def test_the_profile_of_rwkv8_can_come_from_a_variable(monkeypatch):
    monkeypatch.setenv("BURN_DRAGON_BENCH_PROFILE", "full")
    report = dragonrt.bench.run("rwkv8", device="cpu", cpu_seconds=0)
    assert (report.settings["profile"], len(report.rows)) == ("full", 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lengths": []}, "lengths"), ({"samples": 0}, "samples"), ({"profile": "full"}, "option")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=f"{message}: expected"):
        dragonrt.bench.run("gdn", device="cpu", **options)


@pytest.mark.gpu
def test_on_the_gpu():
    report = dragonrt.bench.run("gdn", lengths=[100], device="cuda", samples=2, iters=2)
    assert (report.device["kind"], len(report.rows), report.failures) == ("cuda", 8, [])
    assert report.rows[1]["max_abs_from_baseline"] == 0


@pytest.mark.gpu
def test_the_graph_suite():
    report = dragonrt.bench.run("graph", samples=1, iters=2)
    assert ([row["variant"] for row in report.rows], report.failures) == (
        ["direct", "graph"] * 2,
        [],
    )
    assert "host ns/product" in report.format()


@pytest.mark.gpu
def test_the_lowbit_suite():
    report = dragonrt.bench.run("lowbit", device="cuda", warmup=0, samples=1, iters=1)
    assert (len(report.rows), report.failures) == (2 * 6 + 4 * 5 + 1 + 1, [])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("suite", "rows"), [("recurrent", 2 * 3), ("rwkv8", 2 * 2), ("decode", 2 * 2 + 3)]
)
def test_the_recurrences_suites(monkeypatch, suite, rows):
    monkeypatch.setattr(dragon, "ATTENTION_SHAPES", (Shape(1, 1, 128, 1024, 256),))
    monkeypatch.setattr(decode, "BATCHES", (2,))
    report = dragonrt.bench.run(suite, device="cuda", warmup=0, samples=1, iters=1)
    assert (len(report.rows), report.failures) == (rows, [])
