import dataclasses

import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

import dragonrt
from dragonrt.bench import Report, plot
from tests.bench.test_report import STORED


@pytest.fixture
def report():
    return Report.load(STORED)


def texts(artist):
    return [text.get_text() for text in artist.findobj(Text)]


def lengths(axes):
    return [bar.get_width() for bar in axes.patches]


def colours(axes):
    return [to_hex(bar.get_facecolor()) for bar in axes.patches]


@pytest.mark.parametrize(
    ("suite", "key", "labels"),
    [
        ("gdn", "tokens_per_s", [f"{x}M tokens/s" for x in ("1.10", "1.24", "2.30", "1.89")]),
        ("decode", "gb_per_s", ["113 GB/s", "127 GB/s", "235 GB/s", "194 GB/s"]),
        ("rwkv8", "speedup", ["1.00x", "1.12x", "2.09x", "1.72x"]),
    ],
)
def test_bars_and_their_labels_show_the_suites_measure(report, suite, key, labels):
    compared, alone = dataclasses.replace(report, suite=suite).plot().axes
    assert lengths(compared) == [row[key] for row in report.rows[:4]]
    key = "tokens_per_s" if key == "speedup" else key
    assert lengths(alone) == [row[key] for row in report.rows[5:]]
    skipped = f"did not run: {report.rows[4]['skipped']}"
    assert [text.get_text() for text in compared.texts] == [*labels, skipped]


@pytest.mark.parametrize(("value", "label"), [(957.4, "957"), (1590, "1.59k"), (999_999, "1.00M")])
def test_a_label_has_three_digits(report, value, label):
    report.rows[0]["tokens_per_s"] = value
    assert report.plot().axes[0].texts[0].get_text() == f"{label} tokens/s"


def test_without_its_baseline_a_case_shows_throughput(report):
    rows = [row | {"speedup": None} for row in report.rows[3:5]]
    (axes,) = dataclasses.replace(report, suite="recurrent", rows=rows).plot().axes
    assert lengths(axes) == [rows[0]["tokens_per_s"]]


def test_a_failed_row_is_marked_and_does_not_win(report):
    assert colours(report.plot().axes[0]) == [plot._OTHER, plot._OTHER, plot._BEST, plot._OTHER]
    report.rows[2]["passed"] = False
    axes = report.plot().axes[0]
    assert colours(axes) == [plot._OTHER, plot._OTHER, plot._FAILED, plot._BEST]
    assert sum(text.startswith("FAILED") for text in texts(axes)) == 1


def test_the_graph_suite_has_device_time_and_host_time(report):
    rows = [
        row | {"us_per_product": device, "host_ns_per_product": host}
        for row, device, host in zip(report.rows, (1, 2), (4, 3), strict=False)
    ]
    device, host = dataclasses.replace(report, suite="graph", rows=rows).plot().axes
    assert (lengths(device), colours(device)) == ([1, 2], [plot._BEST, plot._OTHER])
    assert (lengths(host), colours(host)) == ([4, 3], [plot._OTHER, plot._BEST])


def test_the_cpu_is_named():
    figure = dragonrt.bench.run("rwkv8", device="cpu").plot()
    assert any("on the CPU" in text for text in texts(figure))


@pytest.mark.parametrize(
    ("name", "start"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.jpg", b"\xff\xd8")]
)
def test_the_suffix_chooses_the_format(report, tmp_path, name, start):
    report.plot(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a", "suffix: expected"), ("absent/a.png", "No such file"), ("folder.png", "cannot write")],
)
def test_bad_paths(report, tmp_path, name, message):
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(ValueError, match=message):
        report.plot(tmp_path / name)


def test_checking_a_path_changes_nothing(tmp_path):
    (tmp_path / "old.png").write_text("kept")
    for name in ("old.png", "new.png"):
        plot.check_path("path", tmp_path / name)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old.png": "kept"}
