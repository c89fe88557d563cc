"""The five operations: their results and gradients, and what PyTorch asks of an operator."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import dragonrt.torch
from dragonrt.ops.gdn.serving.step import STEP
from dragonrt.torch import device
from dragonrt.torch.operators import Operator
from tests.torch.cases import (
    CASES,
    GDN,
    PRODUCTS,
    RECURRENCES,
    Calls,
    assert_identical,
    assert_within_limits,
    each,
    error,
    with_gradients,
)


@each(CASES)
def test_results_and_gradients(every_path, case):
    inputs = case.inputs(every_path, torch.bfloat16)
    before = {name: x.detach().clone() for name, x in inputs.items()}
    found = with_gradients(case, inputs)
    assert_within_limits(found, with_gradients(case.exactly, inputs), torch.bfloat16)
    assert (found["result 0"].dtype, found["result 0"].device.type) == (torch.bfloat16, every_path)
    assert_identical(inputs, before)


@each(CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_types(place, case, dtype):
    inputs = case.inputs(place, dtype, tokens=70)
    assert_within_limits(with_gradients(case, inputs), with_gradients(case.exactly, inputs), dtype)


@each(RECURRENCES)
def test_float64_on_the_cpu(case):
    inputs = case.inputs("cpu", torch.float64)
    torch.testing.assert_close(with_gradients(case, inputs), with_gradients(case.exactly, inputs))


@each(CASES)
def test_transposed_views(place, case):
    inputs = case.inputs(place, torch.bfloat16)
    views = {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in inputs.items()}
    expected = with_gradients(case.exactly, inputs)
    assert_within_limits(with_gradients(case, views), expected, torch.bfloat16)


def test_the_stand_in_runs_kernels_on_the_tensors_own_memory(stand_in):
    inputs = GDN.inputs("cpu", torch.bfloat16)
    stand_in.launched.clear()
    GDN(**inputs)
    assert stand_in.launched
    view = inputs["v"][1:, :, 1::2]
    address, facts = device.READERS.read(view)
    assert address == view.data_ptr()
    assert facts[0].describe("v", facts)[1].strides == tuple(2 * step for step in view.stride())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_numpy_sees_the_tensors_own_memory(dtype):
    view = torch.randn(4, 6, dtype=dtype, requires_grad=True).T[1:]
    array = device.Tensors().numpy_view(view)
    assert array.ctypes.data == view.data_ptr()
    assert array.astype(np.float32).tolist() == view.tolist()
    assert view.untyped_storage().resizable()


@each(CASES)
def test_no_other_operator_runs(place, case):
    """No copy, and no zeros for the gradient of a final state that is not used."""
    inputs = case.inputs(place)
    grad = torch.ones_like(case(**inputs)[0])
    with Calls() as calls:
        torch.autograd.grad(case(**inputs)[0], list(inputs.values()), grad)
    others = {operator for operator, _ in calls.seen if operator.namespace != "dragonrt"}
    assert calls.ours()
    assert others <= {torch.ops.aten.detach.default}


@each(RECURRENCES)
@pytest.mark.parametrize("used", [0, 1], ids=["output", "state"])
def test_one_result_alone_is_used(place, case, used):
    inputs = case.inputs(place)
    found, expected = (
        torch.autograd.grad(f(**inputs)[used].sum(), list(inputs.values()), materialize_grads=True)
        for f in (case, case.exactly)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("gated_delta_rule", ["initial_state"]), ("recurrent_attention", ["decay", "rho"])],
)
def test_without_states(place, name, left_out):
    case = CASES[name]
    inputs = {name: x for name, x in case.inputs(place).items() if name not in left_out}
    assert case(**inputs, return_state=False)[1] is None
    expected = with_gradients(lambda **x: case.exactly(**x)[:1], inputs)
    assert_within_limits(with_gradients(case, inputs, return_state=False), expected)


@each(CASES)
def test_zero_tokens(every_path, case):
    inputs = case.inputs(every_path, torch.bfloat16, tokens=0)
    output, *finals = case(**inputs)
    states = list(inputs.values())[len(inputs) - len(finals) :]
    assert output.numel() == 0
    assert_identical(finals, states)
    sum(x.sum() for x in (output, *finals)).backward()
    for x in inputs.values():
        assert (x.grad == any(x is state for state in states)).all()


def test_the_delta_rules_options(place):
    def rearranged(q, k, initial_state, **others):
        q, k = (x.repeat(1, 1, 2, 1) for x in (q, k))
        options = {"initial_state": initial_state.mT, "scale": 0.7, "normalize_qk": True}
        output, state = GDN.exactly(q=q, k=k, **others, **options)
        return output, state.mT

    inputs = GDN.inputs(place)
    inputs |= {"q": 3 * inputs["q"], "initial_state": inputs["initial_state"].mT.contiguous()}
    options = {"head_map": "cyclic", "state_layout": "vk", "split_sequence": True}
    found = with_gradients(GDN, inputs, scale=0.7, normalize_qk=True, **options)
    assert_within_limits(found, with_gradients(rearranged, inputs))


@pytest.mark.parametrize("kind", ["list", "on the host", "beside the inputs"])
def test_packed_sequences(every_path, kind):
    def packed(initial_state, **rows):
        rows = {name: x.flatten(0, 1)[None] for name, x in rows.items()}
        output, state = GDN(**rows, initial_state=initial_state, cu_seqlens=offsets)
        return output.view(inputs["v"].shape), state

    inputs, offsets = GDN.inputs(every_path, torch.bfloat16), [0, 19, 38]
    if kind != "list":
        offsets = torch.tensor(offsets, device="cpu" if kind == "on the host" else every_path)
    assert_identical(with_gradients(packed, inputs), with_gradients(GDN, inputs))


@each(PRODUCTS)
@pytest.mark.parametrize("weight_format", ["int8", "int4", "binary"])
@pytest.mark.parametrize("calibration", ["max", "mean"])
def test_weight_formats(place, case, weight_format, calibration):
    inputs, options = (
        case.inputs(place),
        {"weight_format": weight_format, "calibration": calibration},
    )
    expected = with_gradients(case.exactly, inputs, **options)
    assert_within_limits(with_gradients(case, inputs, **options), expected)


@each(PRODUCTS)
def test_products_save_codes_and_skip_unwanted_gradients(place, case):
    inputs, saved = case.inputs(place), []
    inputs["weight"].requires_grad_(False)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        (result,) = case(**inputs)
    batch, _, tokens, _ = result.shape
    assert {x.shape for x in saved if x.dtype != torch.int8} == {(batch, 1, tokens, 1), ()}
    with Calls() as calls:
        result.sum().backward()
    assert ["grad_input" in str(operator) for operator, _ in calls.ours()] == [True]


@each(CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(place, case, dtype):
    inputs = case.inputs(place)
    with torch.autocast(place, dtype):
        output, *states = case(**inputs)
        found = with_gradients(case, inputs)
    needs_range = case is CASES["recurrent_attention"] and dtype == torch.float16
    assert output.dtype == (torch.float32 if needs_range else dtype)
    assert all(x.dtype == torch.float32 for x in (*states, *(found[name] for name in inputs)))
    for name, expected in with_gradients(case.exactly, inputs).items():
        assert error(found[name], expected) < 4 * torch.finfo(dtype).eps, name


@each(CASES)
def test_opcheck(place, case):
    """Of the forward operator and of those that its backward pass calls."""
    with Calls() as calls:
        with_gradients(case, case.inputs(place, torch.bfloat16, tokens=5))
    assert len(calls.ours()) > 1
    for index, (operator, arguments) in enumerate(calls.ours()):
        leaves = [
            x.detach().requires_grad_(index == 0) if torch.is_tensor(x) else x for x in arguments
        ]
        torch.library.opcheck(operator, leaves)


def test_opcheck_with_other_options(place):
    q, k, v, g, beta, _ = GDN.inputs(place, tokens=5).values()
    rows = [x[:1].detach().requires_grad_() for x in (q, k, v, g, beta)]
    offsets = torch.tensor([0, 2, 2, 5], dtype=torch.int32, device=place)
    for return_state in (False, True):
        options = 0.5, "cyclic", "vk", "highest", "auto", True, False, return_state
        torch.library.opcheck(torch.ops.dragonrt.gated_delta_rule, (*rows, None, offsets, *options))


def test_an_update_in_place_reaches_the_operators_schema():
    step = Operator("step_for_a_test", STEP).overload
    *rows, state = (x.detach() for x in GDN.inputs("cpu", tokens=2).values())
    expected, version = GDN(**GDN.inputs("cpu", tokens=2)), state._version
    arguments = *rows, state, *[None] * 6, "silu", "grouped", "kv", False, 1e-6, None
    torch.testing.assert_close((step(*arguments), state), expected)
    assert state._version > version
    torch.library.opcheck(step, arguments, test_utils=("test_schema", "test_faketensor"))


@each(CASES)
def test_one_compiled_graph_serves_every_length(place, case):
    torch.compiler.reset()
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((19, "default"), (7, "fail_on_recompile")):
        inputs = case.inputs(place, tokens=tokens)
        with torch.compiler.set_stance(stance):
            found = with_gradients(case._replace(function=compiled), inputs)
        assert_identical(found, with_gradients(case, inputs))


def test_the_compiler_stays_out_of_an_operator_that_it_has_not_captured():
    @torch.compiler.disable(recursive=False)
    def uncaptured(*tensors):
        return torch.ops.dragonrt.rwkv8(*tensors, "highest", True)

    graphs, inputs = [], CASES["rwkv8"].inputs("cpu")
    compiled = torch.compile(
        lambda *x: uncaptured(*x), backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_identical(compiled(*inputs.values()), CASES["rwkv8"](**inputs))
    assert graphs == []


def test_inductor(place):
    """All five in one graph, with results that are None."""

    def everything(**inputs):
        results = []
        for name, case in CASES.items():
            own = {key.split()[1]: x for key, x in inputs.items() if key.startswith(f"{name} ")}
            options = {"return_state": False} if name in RECURRENCES else {}
            results.append(case(**own, **options)[0])
        return results

    inputs = {
        f"{name} {key}": x for name, case in CASES.items() for key, x in case.inputs(place).items()
    }
    found = with_gradients(torch.compile(everything, fullgraph=True), inputs)
    assert_identical(found, with_gradients(everything, inputs))


@each(CASES)
def test_meta_tensors(case):
    found, expected = (with_gradients(case, case.inputs(place)) for place in ("meta", "cpu"))
    for name, x in expected.items():
        assert (found[name].shape, found[name].dtype) == (x.shape, x.dtype)


@each(CASES)
def test_inference_mode_and_results_changed_in_place(place, case):
    inputs = case.inputs(place, torch.bfloat16)
    with torch.inference_mode():
        inferred = case(**inputs)
    assert_identical(inferred, case(**inputs))
    doubled = with_gradients(lambda **x: [y.mul_(2) for y in case(**x)], inputs)
    assert_identical(doubled, {name: 2 * x for name, x in with_gradients(case, inputs).items()})


def test_an_input_changed_before_the_backward_pass_is_noticed():
    inputs = GDN.inputs("cpu")
    output, _ = GDN(**inputs)
    inputs["initial_state"].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@each(CASES)
def test_missing_derivatives_raise(case):
    inputs = case.inputs("cpu")
    name, first = next(iter(inputs.items()))
    (grad,) = torch.autograd.grad(case(**inputs)[0].square().sum(), first, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        grad.sum().backward()
    constants = {name: x.detach() for name, x in inputs.items()}
    with forward_ad.dual_level():
        constants[name] = forward_ad.make_dual(constants[name], torch.ones_like(first))
        with pytest.raises(NotImplementedError, match="jvp"):
            case(**constants)


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"),
    [
        ("gated_delta_rule", {"k": np.ones(3)}, TypeError, "k: expected a tensor, got ndarray"),
        ("gated_delta_rule", {"g": None}, TypeError, "g: expected a tensor, got NoneType"),
        ("gated_delta_rule", {"g": torch.ones(3)}, ValueError, "g: expected shape"),
        ("gated_delta_rule", {"v": torch.ones(2, 19, 4, 8).half()}, TypeError, "v: .* got float16"),
        ("gated_delta_rule", {"initial_state": torch.ones(2)}, ValueError, "initial_state: "),
        ("gated_delta_rule", {"head_map": 1}, ValueError, "head_map: expected 'grouped'"),
        ("gated_delta_rule", {"scale": "1"}, TypeError, "scale: expected a number"),
        ("gated_delta_rule", {"cu_seqlens": [0, 20]}, ValueError, "cu_seqlens: expected to end"),
        ("gated_delta_rule", {"cu_seqlens": [0.0, 1]}, TypeError, "cu_seqlens: expected int32"),
        ("gated_delta_rule", {"cu_seqlens": "0"}, TypeError, "cu_seqlens: expected a tensor or"),
        ("recurrent_attention", {"decay": 0.9}, TypeError, "decay: expected a tensor, got float"),
        ("rwkv8", {"decay": torch.ones(3, 24).bool()}, TypeError, "decay: .* got bool"),
        ("rwkv8", {"precision": None}, ValueError, "precision: expected"),
        ("lowrank_projection", {"weight_format": "int2"}, ValueError, "weight_format: expected"),
        ("lowrank_projection", {"weight": torch.ones(3, 1, 1).int()}, TypeError, "got int32"),
        ("lowrank_projection", {"weight": torch.ones(3)}, ValueError, "weight: expected shape"),
        ("decoder_tail", {"weight": torch.ones(144, 32, device="meta")}, TypeError, "one on meta"),
        ("decoder_tail", {"y": torch.ones(2, 3, 4, 5)}, ValueError, r"weight: .* = \[15, 32\]"),
        ("lowrank_projection", {"x": torch.ones(2, 2, 4, 32)}, ValueError, r"weight: .*\[2, 32, "),
    ],
)
def test_bad_input(name, change, kind, message):
    with pytest.raises(kind, match=message):
        getattr(dragonrt.torch, name)(**CASES[name].inputs("cpu") | change)
