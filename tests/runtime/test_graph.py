"""`dragonrt.capture`."""

import gc
import threading
import weakref

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import Generator
from dragonrt.runtime import recording
from dragonrt.runtime.dtypes import FLOAT16
from tests.runtime.foreign import keep_busy

ADD = """extern "C" __global__ void add(float* x, const float* y) {
  x[threadIdx.x] += {{ factor }} * y[threadIdx.x];
}"""


def add(x, y, factor=1):
    dragonrt.compile(source=ADD, factor=factor)["add"].launch(1, x.size, x, y)


def test_needs_a_gpu(no_driver):
    with pytest.raises(dragonrt.GpuUnavailableError), dragonrt.capture():
        pytest.fail("the block ran")


def test_another_threads_arrays_are_not_kept():
    graph, mine = recording.Recording(), np.ones(4, "f")
    other = threading.Thread(target=dragonrt.lowbit.quantize, args=[np.ones(4, "f")])
    recording.RECORDINGS.append(graph)
    try:
        other.start()
        other.join()
        dragonrt.lowbit.quantize(mine)
    finally:
        recording.RECORDINGS.clear()
    assert [array is mine for array in graph.kept] == [True]


@pytest.mark.gpu
class TestOnTheGpu:
    def test_a_first_call_is_recorded_and_replays_read_current_contents(self, cupy):
        x, y = cupy.zeros(4, "f"), cupy.ones(4, "f")
        with dragonrt.capture() as graph:
            add(x, y * 2, factor=7)
        assert x.tolist() == [0] * 4
        graph.launch()
        y[...] = 10
        with cupy.cuda.Stream() as stream:
            graph.launch()
        graph.launch(stream.ptr)
        graph.launch(stream)
        assert x.tolist() == [14 + 3 * 140] * 4

    def test_a_freed_temporary_is_not_handed_to_another_array(self, cupy):
        x, stream = cupy.ones(1000, "f"), cupy.cuda.Stream()
        with dragonrt.capture(stream) as graph:
            x += x * 2
        with stream:
            bystanders = [cupy.full(1000, 5, "f") for _ in range(8)]
            graph.launch()
        assert all((array == 5).all() for array in bystanders)
        assert (x == 3).all()

    @pytest.mark.parametrize("ending", ["close", "collect"])
    def test_keeps_arrays_alive_until_it_ends(self, cupy, ending):
        plan = dragonrt.MatmulPlan(1, 8, 8, FLOAT16)
        a, b, c = (cupy.ones((rows, 8), FLOAT16) for rows in (1, 8, 1))
        plan.execute(a, b, c)
        with dragonrt.capture() as graph:
            plan.execute(a, b, c, 1.0, 0.0)
        weight = weakref.ref(b)
        del a, b
        c[...] = 0
        graph.launch()
        assert weight() is not None
        assert (c == 8).all()
        if ending == "close":
            graph.close()
        else:
            del graph
        assert weight() is None

    def test_closing_waits_for_replays_on_any_stream(self, cupy):
        stream = cupy.cuda.Stream(non_blocking=True)
        with dragonrt.capture() as graph:
            keep_busy(None)
        graph.launch(stream)
        assert not stream.done
        graph.close()
        assert stream.done

    def test_results_made_inside_outlive_the_graph(self, cupy):
        x = Generator(cupy, 0, 1, 2).recurrence(70)
        state = x.state.copy()
        with dragonrt.capture() as graph:
            y, _ = dragonrt.gdn_recurrence(*x, precision="fast")
        graph.launch()
        graph.close()
        assert (y == dragonrt.gdn_recurrence(state, *x[1:], precision="fast").y).all()
        assert (state == x.state).all()

    @pytest.mark.parametrize("mistake", [lambda x: 1 / 0, lambda x: x.device.synchronize()])
    def test_an_exception_ends_the_capture_and_leaves_the_stream_usable(self, cupy, mistake):
        x, stream = cupy.zeros(4, "f"), cupy.cuda.Stream()
        failures = ZeroDivisionError, cupy.cuda.runtime.CUDARuntimeError
        with pytest.raises(failures), dragonrt.capture(stream) as graph:
            mistake(x)
        assert graph.closed
        with stream:
            add(x, cupy.ones(4, "f"))
        assert x.tolist() == [1] * 4

    def test_misuse(self, cupy):
        with dragonrt.capture() as graph:
            for misuse in (graph.launch, graph.close):
                with pytest.raises(ValueError, match="the graph is still being captured"):
                    misuse()
            with pytest.raises(ValueError, match="already being captured"):
                dragonrt.capture(cupy.cuda.get_current_stream()).__enter__()
        graph.close()
        graph.close()
        with pytest.raises(ValueError, match="launch: the graph is closed"):
            graph.launch()
        with pytest.raises(ValueError, match="got the default stream"):
            dragonrt.capture(0).__enter__()

    def test_a_call_on_another_stream_is_refused(self, cupy):
        x, other = cupy.ones(4, "f"), cupy.cuda.Stream(non_blocking=True)
        kernel = dragonrt.compile(source=ADD, factor=1)["add"]
        with dragonrt.capture():
            for stream in (other, cupy.cuda.Stream.null):
                with pytest.raises(ValueError, match="stream: expected one that is being captured"):
                    kernel.launch(1, 4, x, x, stream=stream)
        assert x.tolist() == [1] * 4

    def test_a_graph_dropped_during_a_capture_by_cupy(self, cupy):
        x = cupy.ones(4, "f")
        with dragonrt.capture() as old:
            add(x, x * 2)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            del old
            add(x, x)
            new = stream.end_capture()
        new.launch()
        assert x.tolist() == [2] * 4

    def test_a_graph_dropped_during_another_capture(self, cupy):
        x = cupy.ones(4, "f")
        with dragonrt.capture() as old:
            add(x, x * 2)
        with dragonrt.capture() as new:
            del old
            add(x, x * 2)
        new.launch()
        assert x.tolist() == [3] * 4

    def test_dropped_graphs_leave_nothing_behind(self, cupy):
        x = cupy.zeros(4, "f")
        pools = []
        gc.disable()  # memory must go with the last reference, not with the next collection
        try:
            for _ in range(20):
                with dragonrt.capture() as graph:
                    add(x, cupy.ones(4, np.float32))
                    pools.append(cupy.cuda.get_allocator().__self__)
                assert pools[-1].total_bytes() > 0
                graph.launch()
            del graph
            assert [pool.total_bytes() for pool in pools] == [0] * 20
        finally:
            gc.enable()
        assert x.tolist() == [20] * 4
