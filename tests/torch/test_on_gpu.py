"""Streams, memory and graphs, which only a card has."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dragonrt
from tests.torch.cases import CASES, GDN, LAYER, assert_identical, each, with_gradients

pytestmark = pytest.mark.gpu
WITH_LAYER = CASES | {"delta_layer": LAYER}


def training_step(case, inputs):
    results = case(**inputs)
    return *results, *torch.autograd.grad(results, list(inputs.values()), results)


@each(WITH_LAYER)
def test_runs_on_the_current_stream(cuda, case):
    """The inputs arrive late on a stream of their own, so that any other would read zeros."""
    inputs = case.inputs(cuda, torch.bfloat16)
    expected = training_step(case, inputs)
    late = {name: torch.zeros_like(x).requires_grad_() for name, x in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for name, x in late.items():
            x.detach().copy_(inputs[name].detach())
        found = training_step(case, late)
    torch.cuda.synchronize()
    assert_identical(found, expected)


@each(WITH_LAYER)
def test_all_memory_is_pytorchs(cuda, cupy, case):
    class Allocations(cupy.cuda.MemoryHook):
        count = 0

        def malloc_preprocess(self, **_):
            self.count += 1

    inputs = case.inputs(cuda, torch.bfloat16, tokens=300)
    # The hook is this thread's alone, and autograd's own may free the first step's tensors late.
    with torch.autograd.set_multithreading_enabled(False):
        training_step(case, inputs)
        gc.collect()  # or earlier tests' tensors may be freed in between
        before = torch.cuda.memory_allocated()
        with Allocations() as allocations:
            results = training_step(case, inputs)
    assert allocations.count == 0
    assert torch.cuda.memory_allocated() >= before + sum(x.nbytes for x in results)
    del results
    assert torch.cuda.memory_allocated() == before


@each(WITH_LAYER)
def test_a_graph_replays_a_training_step_on_new_contents(cuda, case):
    """With no warm-up: this length is planned inside the capture."""
    inputs, fresh = (case.inputs(cuda, torch.bfloat16, tokens=83, seed=seed) for seed in (0, 1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = training_step(case, inputs)
    bystanders = [torch.ones(1 << size, device=cuda) for size in range(8, 20)]
    for name, x in inputs.items():
        x.detach().copy_(fresh[name].detach())
    graph.replay()
    assert_identical(found, training_step(case, fresh))
    assert all((x == 1).all() for x in bystanders)


def test_a_graph_replays_the_layer_on_new_offsets(cuda):
    inputs = LAYER.inputs(cuda, torch.bfloat16, tokens=83)
    inputs |= {name: inputs[name][:1].detach().requires_grad_() for name in "xabz"}
    offsets = torch.tensor([0, 20, 83], dtype=torch.int32, device=cuda)
    packed = functools.partial(LAYER, cu_seqlens=offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = training_step(packed, inputs)
    offsets.copy_(torch.tensor([0, 70, 72]))
    graph.replay()
    assert_identical(found, training_step(packed, inputs))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_refuses_offsets_on_the_host(cuda):
    rows = {name: x[:1] for name, x in GDN.inputs(cuda).items()}
    refused = pytest.raises(ValueError, match="cu_seqlens: expected a GPU array during graph")
    with refused, torch.cuda.graph(torch.cuda.CUDAGraph()):
        GDN(**rows, cu_seqlens=[0, 19])


def test_compiled_into_graphs(cuda):
    compiled = torch.compile(GDN.function, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        inputs = GDN.inputs(cuda, torch.bfloat16, seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_identical(with_gradients(compiled, inputs), with_gradients(GDN, inputs))


def test_a_new_thread(cuda):
    inputs = GDN.inputs(cuda, torch.bfloat16)
    with ThreadPoolExecutor(1) as thread:
        assert_identical(thread.submit(GDN, **inputs).result(), GDN(**inputs))


def test_the_array_functions_still_give_cupy_results(cuda, cupy):
    q, k, v, g, beta, _ = GDN.inputs(cuda).values()
    output, _ = dragonrt.gated_delta_rule(q, k, v, g, beta)
    assert isinstance(output, cupy.ndarray)
    assert_identical(torch.from_dlpack(output), GDN(q=q, k=k, v=v, g=g, beta=beta)[0])


def test_bad_input(cuda):
    inputs = GDN.inputs(cuda)
    with pytest.raises(TypeError, match="g: expected an array on cuda:0, as q is, got one on the"):
        GDN(**inputs | {"g": inputs["g"].cpu()})
    with pytest.raises(TypeError, match=r"q: expected .* got float64"):
        GDN(**GDN.inputs(cuda, torch.float64))
