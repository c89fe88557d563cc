"""The drop-ins for FLA's convolution and gated norm."""

import itertools

import pytest
import torch
from torch.nn.functional import silu

from dragonrt.torch import causal_conv1d, rms_norm_gated
from tests.interface import parameters
from tests.torch.cases import (
    Calls,
    Case,
    assert_identical,
    assert_within_limits,
    convolution,
    each,
    with_gradients,
)


def _conv_formula(
    x, weight, bias=0, residual=0, initial_state=None, activation=None, output_final_state=False
):
    if initial_state is None:
        initial_state = x.new_zeros(len(x), *weight.shape)
    y, _ = convolution(x, weight, bias, initial_state[..., 1:])
    state = torch.cat([initial_state, x.mT], 2)[..., -weight.shape[1] :]
    return (silu(y) if activation else y) + residual, state if output_final_state else None


def _norm_formula(x, g, weight, bias, activation="swish", residual=0, prenorm=False, eps=1e-6):
    summed = x + residual
    y = summed / (summed.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    y = y * g.sigmoid() * (1 if activation == "sigmoid" else g)
    return (y, summed) if prenorm else y


def _draw_conv(tokens):
    shapes = {"x": (2, tokens, 40), "weight": (40, 4), "bias": (40,), "initial_state": (2, 40, 4)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}, {}


def _draw_norm(tokens):
    x, g = torch.randn(2, 2, tokens, 4, 48)
    return {"x": x.clone(), "g": g.clone(), "weight": 0.5 + torch.rand(48)}, {}


CONV = Case(causal_conv1d, _conv_formula, _draw_conv)
NORM = Case(rms_norm_gated, _norm_formula, _draw_norm)
USUAL = {CONV: {"activation": "silu", "output_final_state": True}, NORM: {"bias": None}}
both = each({"conv": CONV, "norm": NORM})


def assert_right(case, inputs, dtype=torch.float32, **options):
    found = with_gradients(case, inputs, **options)
    assert_within_limits(found, with_gradients(case.exactly, inputs, **options), dtype)
    assert {x.dtype for x in found.values()} == {dtype}


def test_signatures():
    """Of fla-core 0.6.2."""
    assert parameters(causal_conv1d) == (
        "x weight=None bias=None residual=None initial_state=None output_final_state=False "
        "activation=None backend='triton' cu_seqlens=None cu_seqlens_cpu=None chunk_indices=None "
        "cp_context=None **kwargs"
    )
    assert parameters(rms_norm_gated) == (
        "x g weight bias activation='swish' residual=None prenorm=False residual_in_fp32=False "
        "eps=1e-06"
    )


@both
def test_results_and_gradients(every_path, case):
    assert_right(case, case.inputs(every_path, torch.bfloat16), torch.bfloat16, **USUAL[case])


def test_the_convolutions_defaults(place):
    inputs = CONV.inputs(place, torch.bfloat16)
    inputs = {name: inputs[name] for name in ("x", "weight")}
    assert causal_conv1d(**inputs)[1] is None
    assert_right(CONV, inputs, torch.bfloat16)


@pytest.mark.parametrize("taps", [1, 4])
@pytest.mark.parametrize("tokens", [1, 3, 19])
@pytest.mark.parametrize("has_state", [False, True])
def test_the_convolutions_states_and_residual(taps, tokens, has_state):
    def results(function):
        given = inputs if has_state else inputs | {"initial_state": None}
        y, state = function(**given, activation="swish", output_final_state=True)
        loss = y.square().sum() + state.square().sum()
        return y, state, torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)

    inputs = CONV.inputs("cpu", torch.float64, tokens)
    inputs |= {name: inputs[name][..., :taps] for name in ("weight", "initial_state")}
    inputs["residual"] = torch.randn_like(inputs["x"], requires_grad=True)
    torch.testing.assert_close(results(CONV), results(CONV.exactly))


@pytest.mark.parametrize("has_state", [False, True])
def test_packed_sequences_of_every_length(every_path, has_state):
    def apart(x, initial_state=None, **others):
        states = initial_state.split(1) if has_state else [None] * 5
        pieces = (x[:, start:end] for start, end in itertools.pairwise(offsets))
        results = [
            CONV.exactly(x=piece, initial_state=state, **others)
            for piece, state in zip(pieces, states, strict=True)
        ]
        return torch.cat([y for y, _ in results], 1), torch.cat([state for _, state in results])

    offsets = [0, 0, 2, 6, 6, 19]
    inputs = CONV.inputs(every_path, torch.bfloat16)
    inputs |= {"x": inputs["x"][:1], "initial_state": inputs["initial_state"][[0, 1, 1, 0, 1]]}
    if not has_state:
        del inputs["initial_state"]
    packed = USUAL[CONV] | {"cu_seqlens": torch.tensor(offsets, device=every_path)}
    expected = with_gradients(apart, inputs, **USUAL[CONV])
    assert_within_limits(with_gradients(CONV, inputs, **packed), expected, torch.bfloat16)


@pytest.mark.parametrize("offsets", [None, [0, 0, 0]])
def test_no_tokens_keep_the_state(offsets):
    inputs = CONV.inputs("cpu", tokens=0)
    inputs["x"] = inputs["x"][:1] if offsets else inputs["x"]
    output, state = CONV(**inputs, output_final_state=True, cu_seqlens=offsets)
    assert output.shape == inputs["x"].shape
    assert_identical(state, inputs["initial_state"])


def test_the_convolutions_other_options():
    inputs = CONV.inputs("cpu")
    expected = CONV(**inputs)
    hints = {"backend": "cuda", "cu_seqlens_cpu": torch.ones(1), "chunk_indices": torch.ones(1)}
    assert_identical(CONV(**inputs, **hints, seq_idx=None), expected)
    with pytest.warns(UserWarning, match="dilation: no option of the convolution; ignored"):
        assert_identical(causal_conv1d(**inputs, dilation=2), expected)


@pytest.mark.parametrize(
    "shape", [(48,), (5, 48), (2, 5, 48), (2, 3, 2, 2, 48), (3, 1030)], ids=str
)
@pytest.mark.parametrize("others", [(), ("weight",), ("weight", "bias", "residual")], ids=str)
def test_the_norms_shapes_and_optional_tensors(shape, others):
    shapes = {"x": shape, "g": shape, "residual": shape, "weight": shape[-1:], "bias": shape[-1:]}
    inputs = {name: torch.randn(shapes[name], requires_grad=True) for name in ("x", "g", *others)}
    absent = {name: None for name in ("weight", "bias") if name not in others}
    assert_right(NORM, inputs, **absent, activation="sigmoid", prenorm=True, eps=0.1)


def test_the_norm_adds_its_residual_before_it_rounds(place):
    inputs = NORM.inputs(place, torch.bfloat16)
    inputs["residual"] = torch.randn_like(inputs["x"], requires_grad=True)
    assert_right(NORM, inputs, torch.bfloat16, bias=None, prenorm=True)


def test_the_types_of_the_norms_results():
    inputs = NORM.inputs("cpu", torch.bfloat16) | {"bias": None, "prenorm": True}
    for options, dtype in [
        ({}, torch.bfloat16),
        ({"residual_in_fp32": True}, torch.float32),
        ({"residual": inputs["g"].float()}, torch.float32),
        ({"residual": inputs["g"], "residual_in_fp32": True}, torch.bfloat16),
    ]:
        assert [x.dtype for x in NORM(**inputs, **options)] == [torch.bfloat16, dtype]


def test_the_norms_gate_may_have_its_rows_in_another_shape():
    inputs = NORM.inputs("cpu") | {"bias": None}
    assert_identical(NORM(**inputs | {"g": inputs["g"].flatten(0, 2)}), NORM(**inputs))


@both
def test_opcheck(place, case):
    with Calls() as calls:
        with_gradients(case, case.inputs(place, torch.bfloat16, tokens=5), **USUAL[case])
    assert len(calls.ours()) == 2
    for index, (operator, arguments) in enumerate(calls.ours()):
        leaves = [
            x.detach().requires_grad_(index == 0) if torch.is_tensor(x) else x for x in arguments
        ]
        torch.library.opcheck(operator, leaves)


@both
def test_one_compiled_graph_serves_every_length(place, case):
    torch.compiler.reset()
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((19, "default"), (7, "fail_on_recompile")):
        inputs = case.inputs(place, torch.bfloat16, tokens=tokens)
        with torch.compiler.set_stance(stance):
            found = with_gradients(case._replace(function=compiled), inputs, **USUAL[case])
        assert_identical(found, with_gradients(case, inputs, **USUAL[case]))


@pytest.mark.parametrize(
    ("case", "change", "kind", "message"),
    [
        (CONV, {"weight": None}, TypeError, "weight: expected a tensor, got NoneType"),
        (CONV, {"weight": torch.ones(41, 4)}, ValueError, "weight: expected"),
        (CONV, {"activation": "relu"}, ValueError, "activation: expected one of None, 'silu'"),
        (CONV, {"backend": "numpy"}, ValueError, "backend: expected one of"),
        (CONV, {"initial_state": torch.ones(2, 40, 3)}, ValueError, r"state: .* \[2, 40, 4\]"),
        (CONV, {"residual": torch.ones(40)}, ValueError, "residual: expected shape"),
        (CONV, {"cp_context": object()}, NotImplementedError, "cp_context: not supported"),
        (CONV, {"seq_idx": torch.ones(2, 19)}, NotImplementedError, "seq_idx: .* cu_seqlens"),
        (NORM, {"activation": "gelu"}, ValueError, "activation: expected one of"),
        (NORM, {"g": torch.ones(48)}, ValueError, "g: expected shape"),
        (NORM, {"bias": torch.ones(1)}, ValueError, "bias: expected shape"),
        (NORM, {"x": torch.ones(48).int()}, TypeError, "x: expected a float type"),
        (NORM, {"eps": -1.0}, ValueError, "eps: expected"),
    ],
)
def test_bad_input(case, change, kind, message):
    with pytest.raises(kind, match=message):
        case(**case.inputs("cpu") | USUAL[case] | change)
