"""The suites behind `dragonrt bench`."""

from dragonrt.bench.report import Report
from dragonrt.bench.suites import SUITES, run

__all__ = ["SUITES", "Report", "run"]
