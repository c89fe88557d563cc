"""Arrays of PyTorch, JAX and others in the array functions: order, lifetimes and captures."""

import gc
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dragonrt
from tests.runtime.foreign import ByDLPack, ByInterface, keep_busy

pytestmark = pytest.mark.gpu

SIZE = 64
COPY = """#include <cuda_fp16.h>
extern "C" __global__ void copy(const __half* x, __half* y) { y[threadIdx.x] = x[threadIdx.x]; }"""


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    return jax


@pytest.fixture
def side(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    keep_busy(stream, 0)
    return stream


@pytest.fixture(params=["operation", "own kernel"])
def copy(request, cupy):
    """y = x for float16 [1, SIZE], compiled beforehand."""
    plan, identity = dragonrt.MatmulPlan(1, SIZE, SIZE, "float16"), cupy.eye(SIZE, dtype="e")
    kernel = dragonrt.compile(source=COPY)["copy"]

    def copy(x, y, stream=None):
        if request.param == "operation":
            plan.execute(x, identity, y, stream=stream)
        else:
            kernel.launch(1, SIZE, x, y, stream=stream)

    copy(row(cupy, 0), row(cupy, 0))
    cupy.cuda.Device().synchronize()
    return copy


def row(cupy, value):
    x = cupy.full((1, SIZE), value, "e")
    cupy.cuda.get_current_stream().synchronize()
    return x


def rows(torch, *values):
    tensors = [torch.full((1, SIZE), x, dtype=torch.half, device="cuda") for x in values]
    tensors[0].clone().add_(0)  # loading a kernel would wait for the card
    torch.cuda.synchronize()
    return tensors


def holds(x, value):
    return x.tolist() == [[value] * SIZE]


class TestPyTorch:
    def test_tensors_written_late_on_its_current_stream(self, torch, cupy, copy, side):
        (x,), y = rows(torch, 1), row(cupy, 0)
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            keep_busy(side)
            x.add_(2)
            copy(x, y)
        assert not side.done
        assert holds(y, 3)

    def test_its_later_work_follows_the_call(self, torch, copy, side):
        x, y = rows(torch, 1, 0)
        keep_busy(side)
        copy(x, y, stream=side)
        seen = y.clone()
        x.add_(2)
        assert not side.done
        assert holds(seen, 1)
        side.synchronize()
        assert holds(y, 1)

    def test_a_dropped_tensor_is_not_reused_early(self, torch, cupy, copy, side):
        (x,), y = rows(torch, 1), row(cupy, 0)
        keep_busy(side)
        copy(x, y, stream=side)
        address = x.data_ptr()
        del x
        others = [torch.full((1, SIZE), 9, dtype=torch.half, device="cuda") for _ in range(64)]
        assert address in [other.data_ptr() for other in others]
        side.synchronize()
        assert holds(y, 1)

    def test_replays_are_ordered_as_calls_are(self, torch, copy, side):
        x, y = rows(torch, 1, 0)
        with dragonrt.capture() as graph:
            copy(x, y)
        graph.launch()
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            keep_busy(side)
            x.add_(2)
            graph.launch()
            keep_busy(0)
            graph.launch()
            x.add_(2)
        torch.cuda.synchronize()
        assert holds(y, 3)

    @pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
    def test_its_capture_refuses_a_call_that_it_would_lack(self, torch, copy):
        x, y = rows(torch, 1, 0)
        refused = pytest.raises(ValueError, match=r"capturing a graph, .* use dragonrt\.torch")
        with torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
            copy(x, y)
        assert holds(y, 0)

    def test_its_capture_records_a_call_on_its_stream(self, torch, copy):
        (x, y), graph = rows(torch, 1, 0), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            stream = torch.cuda.current_stream().cuda_stream
            copy(x, y, stream=stream)
            with pytest.raises(ValueError, match="would not keep this call's memory"):
                dragonrt.gdn_gates(x, x, x[0], x[0], stream=stream)
        assert holds(y, 0)
        graph.replay()
        assert holds(y, 1)

    def test_capture_refuses_the_operators(self, torch):
        import dragonrt.torch

        q = torch.ones(1, 1, 1, 8, device="cuda")
        refused = pytest.raises(ValueError, match=r"use torch\.cuda\.graph")
        with dragonrt.capture(), refused:
            dragonrt.torch.gated_delta_rule(q, q, q, q[..., 0], q[..., 0])

    @pytest.mark.parametrize("ending", ["close", "collect", "collect on another thread"])
    def test_its_capture_survives_the_end_of_a_graph(self, torch, cupy, copy, ending):
        (x,), y = rows(torch, 1), row(cupy, 2)
        with dragonrt.capture() as old:
            copy(y + y, y)
        old.launch()
        graphs, graph = [old], torch.cuda.CUDAGraph()
        del old
        with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
            if ending == "collect on another thread":
                thread.submit(graphs.clear).result()
            else:
                graphs[0].close() if ending == "close" else graphs.clear()
            x.add_(2)
        graph.replay()
        assert holds(x, 3)
        assert holds(y, 4)

    def test_autograd_hears_of_a_tensor_that_is_overwritten(self, torch, cupy):
        x, y = rows(torch, 1, 2)
        loss = (x.requires_grad_() * y).sum()
        dragonrt.MatmulPlan(1, SIZE, SIZE, "float16").execute(x, cupy.eye(SIZE, dtype="e"), y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_a_lazily_negated_view_is_refused(self, torch):
        negated = torch.ones(4, dtype=torch.cfloat, device="cuda").conj().imag
        with pytest.raises(TypeError, match=r"x: .* Call resolve_neg\(\)"):
            dragonrt.lowbit.quantize(negated)

    def test_a_subclass(self, torch, cupy, copy):
        (x,), y = rows(torch, 1), row(cupy, 0)
        copy(x.as_subclass(type("Labelled", (torch.Tensor,), {})), y)
        assert holds(y, 1)


class TestJax:
    def test_a_result_that_is_still_in_flight(self, jax, cupy, copy, side):
        @jax.jit
        def slowly(matrix, value):
            for _ in range(40):
                matrix = jax.numpy.tanh(matrix @ matrix)
            return (value * matrix[:1, :SIZE]).astype("float16")

        ones, y = jax.numpy.ones((4096, 4096)), row(cupy, 0)
        slowly(ones, 1.0).block_until_ready()
        copy(slowly(ones, 5.0), y, stream=side)
        side.synchronize()
        assert holds(y, 5)

    @pytest.mark.parametrize("ending", ["dropped", "deleted"])
    def test_a_temporary_lasts_until_it_is_read(self, jax, cupy, copy, side, ending):
        y, x = row(cupy, 0), jax.numpy.full((1, SIZE), 1, "float16").block_until_ready()
        keep_busy(side)
        copy(x, y, stream=side)
        if ending == "deleted":
            x.delete()
        del x
        gc.collect(0)
        others = [jax.numpy.full((1, SIZE), 9, "float16") for _ in range(64)]
        side.synchronize()
        assert holds(y, 1)
        assert holds(others[0], 9)

    def test_its_arrays_are_never_written(self, jax, cupy, copy):
        y = jax.numpy.zeros((1, SIZE), "float16")
        with pytest.raises(ValueError, match="expected an array to write to, got a read-only one"):
            copy(row(cupy, 1), y)
        assert holds(y, 0)

    def test_nor_is_a_bfloat16_pool(self, jax):
        """It has no CUDA array interface to say so."""
        q, pool = jax.numpy.ones((1, 1, 1, 8)), jax.numpy.zeros((1, 1, 8, 8), "bfloat16")
        with pytest.raises(ValueError, match="state: expected an array to write to"):
            dragonrt.gated_delta_rule_step(q, q, q, -q[..., 0], q[..., 0], pool)
        assert not pool.any()

    def test_in_a_graph(self, jax, cupy, copy):
        x, y = jax.numpy.full((1, SIZE), 1, "float16"), row(cupy, 0)
        with dragonrt.capture() as graph:
            copy(x, y)
        del x
        graph.launch()
        assert holds(y, 1)


class TestProtocols:
    def test_the_interfaces_stream_is_joined_without_the_host(self, cupy, copy, side):
        x, y, three = row(cupy, 1), row(cupy, 0), row(cupy, 3)
        keep_busy(side)
        copy(three, x, stream=side)
        copy(ByInterface(x, side), y)
        assert not side.done
        assert holds(y, 3)

    def test_the_interfaces_stream_waits_for_the_call(self, cupy, copy, side):
        x, y, seen = row(cupy, 1), row(cupy, 0), row(cupy, 0)
        keep_busy(None)
        copy(x, ByInterface(y, side))
        copy(y, seen, stream=side)
        side.synchronize()
        assert holds(seen, 1)

    def test_an_array_is_held_until_it_is_read_and_no_longer(self, cupy, copy, side):
        x, y = ByInterface(row(cupy, 1)), row(cupy, 0)
        keep_busy(side)
        copy(x, y, stream=side)
        held = weakref.ref(x)
        del x
        assert held() is not None
        side.synchronize()
        deadline = time.monotonic() + 10
        while held() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert held() is None

    def test_a_read_only_interface_is_only_read(self, cupy, copy):
        x, y = row(cupy, 1), row(cupy, 0)
        with pytest.raises(ValueError, match="expected an array to write to, got a read-only one"):
            copy(x, ByInterface(y, read_only=True))
        assert holds(y, 0)
        copy(ByInterface(x, read_only=True), y)
        assert holds(y, 1)

    def test_dlpack_alone(self, cupy, copy):
        x, y = row(cupy, 1), row(cupy, 0)
        copy(ByDLPack(x), ByDLPack(y))
        assert holds(y, 1)


@pytest.mark.parametrize("wrap", [lambda x: x, ByInterface, ByDLPack])
def test_a_new_thread_is_left_without_a_context(cupy, copy, wrap):
    """One that gained a context would have made it on card 0, whichever the arrays are on."""
    x, y = row(cupy, 1), row(cupy, 0)

    def work(source):
        copy(source, y)
        return cupy.cuda.driver.ctxGetCurrent()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work, wrap(x)).result() == 0
    assert holds(y, 1)


def test_a_capture_by_cupy_refuses_scratch_memory_that_it_would_lose(cupy, side):
    q = cupy.ones((1, 70, 1, 32), np.float16)
    gate = cupy.zeros((1, 70, 1), np.float32)
    side.begin_capture()
    with pytest.raises(ValueError, match=r"would not keep this call's memory\. Use dragonrt"):
        dragonrt.gated_delta_rule_backward(q, q, q, gate, gate, q, stream=side)
    side.end_capture()
