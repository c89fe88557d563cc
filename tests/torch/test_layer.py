"""`DeltaLayer` on tensors: training, and serving on a pool."""

import functools
import gc

import pytest
import torch

from dragonrt.torch import DeltaLayer, StatePool
from tests.torch.cases import (
    KEY_HEADS,
    LAYER,
    Calls,
    assert_identical,
    assert_within_limits,
    error,
    with_gradients,
)
from tests.torch.stand_in import stand_in_for

STATES = "history", "initial_state"
OPTIONS = {"gate": "sigmoid", "eps": 1e-3, "beta_scale": 2.0, "lower_bound": -0.5}


def assert_right(found, expected, dtype=torch.float32):
    """The layer may round h and o, and so has twice the common limits."""
    assert_within_limits(found, expected, dtype, times=2)


def without(inputs, *names):
    return {name: x for name, x in inputs.items() if name not in names}


def test_results_and_gradients(every_path):
    inputs = LAYER.inputs(every_path, torch.bfloat16)
    before = {name: x.detach().clone() for name, x in inputs.items()}
    found = with_gradients(LAYER, inputs)
    assert_right(found, with_gradients(LAYER.exactly, inputs), torch.bfloat16)
    types = [found[f"result {index}"].dtype for index in range(3)]
    assert types == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert_identical(inputs, before)


def test_float32(place):
    inputs = LAYER.inputs(place, tokens=70)
    assert_right(with_gradients(LAYER, inputs), with_gradients(LAYER.exactly, inputs))


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["defaults", "options"])
def test_float64_on_the_cpu(options):
    inputs = LAYER.inputs("cpu", torch.float64)
    found, expected = (with_gradients(f, inputs, **options) for f in (LAYER, LAYER.exactly))
    torch.testing.assert_close(found, expected)


def test_without_states_or_a_bias(place):
    inputs = without(LAYER.inputs(place), "conv_bias", *STATES)
    assert LAYER(**inputs, return_state=False)[1:] == (None, None)
    expected = with_gradients(lambda **x: LAYER.exactly(**x)[:1], inputs)
    assert_right(with_gradients(LAYER, inputs, return_state=False), expected)


@pytest.mark.parametrize("used", range(3), ids=["output", "history", "state"])
def test_one_result_alone_is_used(place, used):
    inputs = LAYER.inputs(place)
    found, expected = (
        torch.autograd.grad(f(**inputs)[used].sum(), list(inputs.values()), materialize_grads=True)
        for f in (LAYER, LAYER.exactly)
    )
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


def test_a_packed_buffer_with_nan_past_its_last_offset(every_path):
    def packed(**inputs):
        for name in "xabz":
            rows = inputs[name].flatten(0, 1)
            inputs[name] = torch.cat([rows, torch.full_like(rows[:9], torch.nan)])[None]
        output, *states = LAYER(**inputs, cu_seqlens=torch.tensor([0, 19, 38], device=every_path))
        assert (output[0, 38:] == 0).all()
        return output[0, :38].unflatten(0, (2, 19)), *states

    inputs = LAYER.inputs(every_path, torch.bfloat16)
    found = with_gradients(packed, inputs)
    assert_right(found, with_gradients(LAYER.exactly, inputs), torch.bfloat16)
    assert_identical(found["result 0"], LAYER(**inputs)[0])


def test_saved_intermediates_give_the_gradients_of_recomputed_ones(every_path):
    inputs = LAYER.inputs(every_path, torch.bfloat16)
    with Calls() as calls:
        found = with_gradients(LAYER, inputs)
    _, (backward, arguments) = calls.ours()
    names = [argument.name for argument in backward._schema.arguments]
    given = dict(zip(names, arguments, strict=True))
    saved = "o", "qk"
    assert all(torch.is_tensor(given[name]) for name in saved)
    with torch.no_grad():
        recomputed = backward(*(given | dict.fromkeys(saved)).values())
    gradients = dict(zip(names, recomputed, strict=False))
    assert_identical(gradients, {name: found[name] for name in inputs})


def test_nothing_is_saved_without_gradients():
    inputs = LAYER.inputs("cpu")
    with torch.no_grad(), Calls() as calls:
        LAYER(**inputs)
    ((operator, arguments),) = calls.ours()
    assert operator(*arguments)[3:] == (None, None)


def test_no_other_operator_runs(place):
    inputs = LAYER.inputs(place, torch.bfloat16)
    grad = torch.ones_like(inputs["z"])
    with Calls() as calls:
        torch.autograd.grad(LAYER(**inputs)[0], list(inputs.values()), grad)
    others = {operator for operator, _ in calls.seen if operator.namespace != "dragonrt"}
    assert len(calls.ours()) == 2
    assert others <= {torch.ops.aten.detach.default}


def test_autocast(place):
    inputs = LAYER.inputs(place)
    with torch.autocast(place, torch.bfloat16):
        found = with_gradients(LAYER, inputs)
    assert found["result 0"].dtype == torch.bfloat16
    assert {found[name].dtype for name in (*inputs, "result 2")} == {torch.float32}
    rounded = inputs | {name: inputs[name].bfloat16() for name in "xz"}
    assert_right(found, with_gradients(LAYER.exactly, rounded), torch.bfloat16)


def test_opcheck(place):
    with Calls() as calls:
        with_gradients(LAYER, LAYER.inputs(place, torch.bfloat16, tokens=5))
    assert len(calls.ours()) == 2
    for index, (operator, arguments) in enumerate(calls.ours()):
        leaves = [
            x.detach().requires_grad_(index == 0) if torch.is_tensor(x) else x for x in arguments
        ]
        torch.library.opcheck(operator, leaves)


def test_one_compiled_graph_serves_every_length(place):
    torch.compiler.reset()
    compiled = torch.compile(LAYER.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((19, "default"), (7, "fail_on_recompile")):
        inputs = LAYER.inputs(place, torch.bfloat16, tokens=tokens)
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled, inputs, eps=1e-5)
        assert_identical(found, with_gradients(LAYER, inputs, eps=1e-5))


def test_a_forward_pass_that_wants_gradients_compiles_for_both_passes(stand_in):
    kernels = stand_in_for(stand_in).kernels(stand_in.target.arch)
    kernels.clear()
    output, _, _ = LAYER(**LAYER.inputs("cpu", torch.bfloat16, tokens=23))  # no plan has 23 yet
    compiled = set(kernels)
    output.backward(torch.ones_like(output))
    assert set(kernels) == compiled
    assert "conv_backward" in {config.name for config in compiled}


def test_meta_tensors():
    found, expected = (with_gradients(LAYER, LAYER.inputs(place)) for place in ("meta", "cpu"))
    for name, x in expected.items():
        assert (found[name].shape, found[name].dtype) == (x.shape, x.dtype)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"gamma": [1.0]}, TypeError, "gamma: expected a tensor, got list"),
        ({"a_log": torch.ones(3)}, ValueError, "a_log: expected shape"),
        ({"history": torch.ones(2, 320, 4)}, ValueError, "history: expected shape"),
        ({"z": torch.ones(2, 19, 4, 48).half()}, TypeError, "z: .* got float16"),
        ({"gate": "relu"}, ValueError, "gate: expected"),
        ({"lower_bound": 1}, ValueError, "lower_bound: expected"),
        ({"beta_scale": 3}, ValueError, "beta_scale: expected"),
    ],
)
def test_bad_input(change, kind, message):
    with pytest.raises(kind, match=message):
        LAYER(**LAYER.inputs("cpu") | change)


def decoding(place, tokens, dtype=torch.bfloat16, **options):
    """Inputs, and a step on their states. The history is cut from a wider one, as in a cache."""
    inputs = {name: x.detach() for name, x in LAYER.inputs(place, dtype, tokens).items()}
    inputs["history"] = torch.nn.functional.pad(inputs["history"], (1, 0))[..., 1:]
    weights = without(inputs, *"xabz", *STATES)
    layer = DeltaLayer(**weights, key_heads=KEY_HEADS, **options)
    return inputs, lambda *arrays: layer.step(*arrays[:4], StatePool(*arrays[4:]))


def arguments_of_step(inputs):
    return [inputs[name] for name in (*"xabz", *STATES)]


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_step_updates_both_states_in_place(every_path, tokens):
    inputs, advance = decoding(every_path, tokens)
    expected = LAYER.exactly(**inputs)
    output = advance(*arguments_of_step(inputs))
    assert error(output, expected[0]) < 1.2e-2
    assert_identical(inputs["history"].double(), expected[1])
    assert error(inputs["initial_state"], expected[2]) < 1.2e-2


def test_a_step_takes_the_layers_options():
    inputs, advance = decoding("cpu", 2, torch.float64, **OPTIONS)
    expected = LAYER.exactly(**inputs, **OPTIONS)
    output = advance(*arguments_of_step(inputs))
    torch.testing.assert_close((output, *(inputs[name] for name in STATES)), expected)


def test_a_step_is_two_launches(stand_in):
    inputs, advance = decoding("cpu", 1)
    stand_in.launched.clear()
    advance(*arguments_of_step(inputs))
    assert len(stand_in.launched) == 2


def test_opcheck_of_a_step(place):
    inputs, advance = decoding(place, 1)
    with Calls() as calls:
        advance(*arguments_of_step(inputs))
    torch.library.opcheck(*calls.ours()[0])


def test_a_step_under_inductor(place):
    results = []
    for wrap in (functools.partial(torch.compile, fullgraph=True), lambda f: f):
        inputs, advance = decoding(place, 1)
        arguments = arguments_of_step(inputs)
        results.append([wrap(advance)(*arguments), *arguments])
    assert_identical(*results)


def serving(place):
    """Inputs of nine tokens, their layer, and a pool that holds their states."""
    inputs = LAYER.inputs(place, torch.bfloat16, 9)
    layer = DeltaLayer(**without(inputs, *"xabz", *STATES), key_heads=KEY_HEADS)
    slots = torch.arange(len(inputs["x"]), device=place).flip(0) + 1
    pool = layer.new_pool(len(slots) + 1, dtype=torch.float32)
    pool.write(slots, *(inputs[name] for name in STATES))
    return inputs, layer, pool, slots


def serve(inputs, layer, pool, slots):
    """A prompt of four tokens, four drafts of which one is kept, and four more."""

    def tokens(start):
        return [inputs[name][:, start : start + 4] for name in "xabz"]

    outputs = [layer.prefill(*tokens(0), pool, slots=slots)]
    outputs.append(layer.step(*tokens(4), pool, slots=slots)[:, :1])
    pool.rewind(slots, torch.full_like(slots, 3))
    outputs.append(layer.step(*tokens(5), pool, slots=slots))
    return torch.cat(outputs, 1), *pool.read(slots)


def test_serving_is_the_forward_pass_without_gradients(every_path):
    inputs, *others = serving(every_path)
    for result, exact in zip(serve(inputs, *others), LAYER.exactly(**inputs), strict=True):
        assert not result.requires_grad
        assert error(result, exact) < 1.2e-2


def test_opcheck_of_serving(place):
    with torch.no_grad(), Calls() as calls:
        serve(*serving(place))
    assert len(calls.ours()) == 6
    for operator, arguments, *keywords in calls.ours():
        detached = [x.detach() if torch.is_tensor(x) else x for x in arguments]
        torch.library.opcheck(operator, detached, *keywords)


def test_serving_under_inductor(place):
    assert_identical(torch.compile(serve, fullgraph=True)(*serving(place)), serve(*serving(place)))


@pytest.mark.gpu
def test_serving_in_a_graph(cuda):
    replayed, direct, graph = serving(cuda), serving(cuda), torch.cuda.CUDAGraph()
    gc.collect()  # freeing another test's graph or memory would end the capture
    with torch.cuda.graph(graph):
        results = serve(*replayed)
    for _ in range(3):
        graph.replay()
        assert_identical(results, serve(*direct))
        replayed[3][0] = direct[3][0] = -1


def test_a_pool_too_large_is_refused(place):
    with pytest.raises(ValueError, match=r"size: 20000000 slots of .* more than is free"):
        serving(place)[1].new_pool(2 * 10**7)


def test_serving_names_an_argument_that_is_no_tensor():
    inputs, layer, pool, slots = serving("cpu")
    with pytest.raises(TypeError, match="slots: expected a tensor, got list"):
        layer.step(*(inputs[name][:, :1] for name in "xabz"), pool, slots=slots.tolist())


@pytest.mark.parametrize("allowed", [False, True])
def test_split_sequence_reaches_a_prefill(allowed):
    x, a, b, z, weight, _, *weights = list(LAYER.inputs("cpu").values())[:9]
    layer = DeltaLayer(weight, *weights, key_heads=KEY_HEADS)
    with Calls() as calls:
        layer.prefill(x, a, b, z, layer.new_pool(2), split_sequence=allowed)
    ((operator, arguments),) = calls.ours()
    names = [argument.name for argument in operator._schema.arguments]
    assert arguments[names.index("split_sequence")] == allowed
