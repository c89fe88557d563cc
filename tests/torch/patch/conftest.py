import pytest


def pytest_collect_file():
    pytest.importorskip("transformers", "5.17", reason='needs pip install "transformers>=5.17"')


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    """The unpatched convolution is what float32 results are held to."""
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
