import pytest


def pytest_collect_file():
    pytest.importorskip("transformers", "5.17", reason='needs pip install "transformers>=5.17"')
