"""What only a card can show: full sizes, streams, graphs, other libraries' arrays, cold caches."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dragonrt
from dragonrt.bench.timing import captured
from dragonrt.inputs.gdn import DeltaRuleInputs, Generator
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32
from tests.backends import needs_memory
from tests.comparisons import assert_same_bits
from tests.ops.gdn.cases import (
    FAST,
    HIGHEST,
    MAIN,
    MMA,
    MMA_SYNC,
    MORE,
    Variant,
    assert_close,
    expected,
    inputs,
    variants,
)

pytestmark = pytest.mark.gpu


def call(gpu, variant, x, **options):
    return dragonrt.gated_delta_rule(
        *x[:5], initial_state=x.state, **variant.options(gpu), **options
    )


@variants()
@pytest.mark.parametrize(("batch", "tokens"), [(1, 4099), (8, 600)])
def test_standard_geometry_repeats_its_bits(gpu, cupy, variant, batch, tokens):
    x = Generator(cupy, 0).delta_rule(batch, tokens, variant.dtype)
    first = call(gpu, variant, x)
    assert_close(first, x.expected().values(), variant.limit)
    for _ in range(10):
        assert all((a == b).all() for a, b in zip(first, call(gpu, variant, x), strict=True))


@pytest.mark.parametrize("normalize_qk", [False, True])
@pytest.mark.parametrize("heads", [(16, 32), (31, 31), (16, 16), (4, 12)], ids=str)
def test_idle_sms_help_and_change_no_bit(gpu, cupy, normalize_qk, heads):
    """Alone, a sequence leaves some idle; four do not. They alternate, so stale memory is wrong."""
    x = Generator(cupy, 0, *heads).delta_rule(4, 8190, BFLOAT16, decay=False)
    unhelped = call(gpu, MMA, x, normalize_qk=normalize_qk)
    for row in 5 * [slice(0, 1), slice(1, 2)]:
        helped = call(gpu, MMA, x._make(a[row] for a in x), normalize_qk=normalize_qk)
        assert all((a == b[row]).all() for a, b in zip(helped, unhelped, strict=True))


@variants(main=[HIGHEST, FAST], more=[])
def test_the_standard_layer_repeats_its_bits(gpu, cupy, variant):
    x = Generator(cupy, 0).recurrence(4099)

    def layer():
        state = x.state.copy()
        return *dragonrt.gdn_recurrence(state, *x[1:], **variant.options(gpu)), state

    first = layer()
    assert_close(first[::2], x.expected().values(), variant.limit)
    for _ in range(10):
        assert all((a == b).all() for a, b in zip(first, layer(), strict=True))


@variants(main=[MAIN[2], MMA, MMA_SYNC], more=[*MAIN[:2], MAIN[3], HIGHEST])
def test_many_sequences(gpu, cupy, variant):
    needs_memory(cupy, 16)
    x = Generator(cupy, 0).delta_rule(1, 2 * 2050, variant.dtype)._replace(state=None)
    output, state = call(gpu, variant, x, cu_seqlens=cupy.arange(0, 4101, 2))
    last = DeltaRuleInputs(*(array[:, -2:] for array in x[:5]), None)
    assert_close([output[:, -2:], state[-1:]], last.expected().values(), variant.limit)


@variants(main=[MMA, MMA_SYNC], more=[MORE[2]])
@pytest.mark.parametrize("packed", [False, True])
def test_past_two_to_the_31_elements(gpu, cupy, variant, packed):
    needs_memory(cupy, 24)
    end = Generator(cupy, 0).delta_rule(1, 1000, BFLOAT16)
    end.g[:, 0] = -np.inf
    x = end._replace(
        **{
            n: cupy.tile(a, (1, 360, *[1] * (a.ndim - 2)))
            for n, a in list(end._asdict().items())[:5]
        }
    )
    options = {"cu_seqlens": [0, 359_000, 360_000]} if packed else {}
    output, state = call(gpu, variant, x._replace(state=None), **options)
    assert output.size > 2**31
    assert_close([output[:, -1000:], state[-1:]], end.expected().values(), variant.limit)


@variants(main=[MAIN[2], MMA, MMA_SYNC], more=[FAST])
def test_a_graph_replay_reads_new_offsets_and_values(gpu, cupy, variant):
    host = variant.inputs(200, sequences=2)
    x = DeltaRuleInputs(*map(cupy.zeros_like, map(gpu.array, host)))
    offsets, out, state = cupy.array([0, 100, 200]), cupy.empty_like(x.v), cupy.empty_like(x.state)
    options = {"cu_seqlens": offsets, "out": out, "state_out": state}
    with cupy.cuda.Stream() as warm_up:
        call(gpu, variant, x, **options)
        warm_up.synchronize()
    graph = captured(lambda _: call(gpu, variant, x, **options), 1)
    for array, contents in zip((*x, offsets), (*host, np.array([0, 7, 150])), strict=True):
        array.set(contents)
    graph.launch()
    assert_close(
        map(gpu.numpy, (out, state)), expected(host, cu_seqlens=[0, 7, 150]), variant.limit
    )


class ForeignStream:
    def __init__(self, stream):
        self._stream = stream

    def __cuda_stream__(self):
        return 0, self._stream.ptr


@pytest.mark.parametrize("spelling", [lambda s: s, lambda s: s.ptr, ForeignStream])
def test_the_call_goes_to_the_given_stream(gpu, cupy, spelling):
    x = DeltaRuleInputs(*map(gpu.array, inputs(FLOAT32, 70)))
    out, state = cupy.zeros_like(x.v), cupy.zeros_like(x.state)
    stream = cupy.cuda.Stream(non_blocking=True)
    direct = call(gpu, MAIN[2], x)
    stream.begin_capture()
    call(gpu, MAIN[2], x, out=out, state_out=state, stream=spelling(stream))
    with pytest.raises(ValueError, match="it is capturing a graph"):
        call(gpu, MAIN[2], x, cu_seqlens=[0, 70], stream=spelling(stream))
    graph = stream.end_capture()
    assert cupy.cuda.get_current_stream().ptr == 0
    assert not out.any()
    graph.launch()
    assert (out == direct.output).all()


@variants(main=[MMA, MMA_SYNC], more=[FAST])
def test_two_threads_on_two_streams_share_no_scratch(gpu, cupy, variant):
    cases = [variant.inputs(700, seed=seed) for seed in range(2)]
    alone = [variant.run(gpu, x) for x in cases]
    on_device = [DeltaRuleInputs(*(gpu.array(a.T).T for a in x)) for x in cases]
    cupy.cuda.Device().synchronize()

    def work(x):
        stream = cupy.cuda.Stream(non_blocking=True)
        results = [call(gpu, variant, x, stream=stream) for _ in range(50)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results, reference in zip(pool.map(work, on_device), alone, strict=True):
            for result in results:
                assert_same_bits(map(gpu.numpy, result), reference)


def test_slices_of_a_packed_projection_need_no_scratch(gpu, cupy):
    if not gpu.arch.features["wgmma"]:
        pytest.skip("the design on mma.sync keeps its prepared chunks in scratch memory")
    x = Generator(cupy, 0).delta_rule(1, 100, BFLOAT16)
    heads = cupy.concatenate(x[:3], axis=2)
    views = x._replace(q=heads[:, :, :16], k=heads[:, :, 16:32], v=heads[:, :, 32:])
    out, pool = cupy.empty_like(x.v), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        call(gpu, MMA, views, out=out, return_state=False)
    assert pool.total_bytes() == 0
    assert (out == call(gpu, MMA, x).output).all()


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_other_libraries_arrays_give_cupy_results(gpu, cupy, library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip({"torch": "torch", "jax": "jax.dlpack"}[library])
    x = DeltaRuleInputs(*map(gpu.array, inputs(BFLOAT16, 70)))
    foreign = DeltaRuleInputs(*map(module.from_dlpack, x))
    if library == "torch":
        foreign.q.requires_grad_()
    result = call(gpu, Variant("auto", BFLOAT16), foreign)
    assert isinstance(result.output, cupy.ndarray)
    assert (result.output == call(gpu, Variant("auto", BFLOAT16), x).output).all()


FIRST_CALL = """
import cupy, dragonrt, numpy
one = cupy.asarray(numpy.full((1, 1, 1, 1), 1, "float32"))
print(dragonrt.gated_delta_rule(one, one, one, one[0], one[0]).output.get().item())
"""


def first_call(cache):
    environment = {**os.environ, "CUPY_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", FIRST_CALL]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_eight_processes_on_a_cold_cache_and_then_a_truncated_file(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(first_call, [tmp_path] * 8))
    assert [result.stdout for result in results] == ["1.0\n"] * 8, results[0].stderr
    cached = list(tmp_path.glob("*.cubin"))
    assert cached
    for file in cached:
        file.write_bytes(file.read_bytes()[:1000])
    assert first_call(tmp_path).stdout == "1.0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="/proc is a folder that even root cannot write")
def test_a_read_only_cache_names_the_setting():
    assert "Set CUPY_CACHE_DIR to a writable folder" in first_call("/proc").stderr


@pytest.fixture
def memory_with_nothing_before_it(cupy):
    """Two megabytes in the middle of a reserved address range that is otherwise unmapped."""
    from cuda.bindings import driver

    size, index = 2 << 20, cupy.empty(1).device.id
    properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
    _, reserved = driver.cuMemAddressReserve(3 * size, 0, 0, 0)
    _, memory = driver.cuMemCreate(size, properties, 0)
    start = int(reserved) + size
    assert driver.cuMemMap(start, size, 0, memory, 0) == (0,)
    assert driver.cuMemSetAccess(start, size, [access], 1) == (0,)
    yield cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(start, size, None, index), 0)
    cupy.cuda.Device().synchronize()
    driver.cuMemUnmap(start, size)
    driver.cuMemRelease(memory)
    driver.cuMemAddressFree(reserved, 3 * size)


@pytest.mark.parametrize("tokens", [1, 9, 63, 65, 700, 5001])
def test_tensor_maps_that_start_before_their_array(cupy, memory_with_nothing_before_it, tokens):
    x = Generator(cupy, 0, 1, 1).delta_rule(1, tokens, BFLOAT16)
    v = cupy.ndarray(x.v.shape, BFLOAT16, memory_with_nothing_before_it)
    v[...] = x.v
    gradients = [
        dragonrt.gated_delta_rule_backward(x.q, x.k, y, x.g, x.beta, y)[:5] for y in (v, x.v)
    ]
    outputs = [
        dragonrt.gated_delta_rule(x.q, x.k, y, x.g, x.beta, out=y, split_sequence=True)
        for y in (v, x.v)
    ]
    for results in gradients, outputs:
        assert_same_bits(*([y.get() for y in result] for result in results))


@pytest.mark.parametrize(("heads", "tokens"), [((16, 16), 8192), ((2, 8), 20000), ((1, 1), 9000)])
def test_split_sequences_at_full_size(cupy, heads, tokens):
    x, between = (
        Generator(cupy, seed, *heads).delta_rule(1, tokens, BFLOAT16, decay=False)
        for seed in range(2)
    )
    # Each call finds the scratch memory of one on other inputs.
    first, *others = [
        dragonrt.gated_delta_rule(*y[:5], initial_state=y.state, split_sequence=True)
        for y in 4 * [between, x]
    ][1::2]
    assert_close(first, x.expected().values(), MMA.limit)
    assert all((a == b).all() for other in others for a, b in zip(first, other, strict=True))
