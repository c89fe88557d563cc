import pytest

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_collect_file():
    pytest.importorskip("torch", reason='needs PyTorch: pip install ".[torch]"')


@pytest.fixture(params=["cpu", GPU])
def place(request):
    """PyTorch's device."""
    return _usable(request.param)


@pytest.fixture
def cuda():
    return _usable("cuda")


@pytest.fixture(params=["cpu", "executor", GPU])
def every_path(request):
    """The same, and the CPU once more, its tensors going to the kernels on the executor."""
    if request.param != "executor":
        return _usable(request.param)
    request.getfixturevalue("stand_in")
    return "cpu"


@pytest.fixture
def stand_in(executor, monkeypatch):
    from tests.torch.stand_in import stand_in_for

    device = stand_in_for(executor)
    monkeypatch.setattr("dragonrt.torch.device.READERS", device.readers)
    yield executor
    device.forget_tensors()


def _usable(place):
    import torch

    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return place
