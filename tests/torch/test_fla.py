"""The drop-ins: each of FLA's options works or raises."""

import pytest
import torch
from torch.nn.functional import softplus

from dragonrt.torch import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.interface import parameters
from tests.torch.cases import GDN, assert_identical, assert_within_limits, error, with_gradients

both = pytest.mark.parametrize(
    "drop_in", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule], ids=["chunk", "fused"]
)

# Of fla-core 0.6.2.
SIGNATURES = {
    chunk_gated_delta_rule: (
        "q k v g beta scale=None initial_state=None output_final_state=False "
        "use_qk_l2norm_in_kernel=False use_beta_sigmoid_in_kernel=False allow_neg_eigval=False "
        "state_v_first=False cu_seqlens=None cu_seqlens_cpu=None chunk_indices=None "
        "cp_context=None return_intermediate_states=False disable_recompute=False use_graph=False "
        "max_num_seqs=None **kwargs"
    ),
    fused_recurrent_gated_delta_rule: (
        "q k v g=None gk=None gv=None beta=None scale=None initial_state=None "
        "output_final_state=False use_qk_l2norm_in_kernel=False use_gate_in_kernel=False "
        "A_log=None dt_bias=None use_beta_sigmoid_in_kernel=False allow_neg_eigval=False "
        "state_v_first=False cu_seqlens=None **kwargs"
    ),
}


@both
def test_signature(drop_in):
    assert parameters(drop_in) == SIGNATURES[drop_in]


@both
def test_defaults(place, drop_in):
    inputs = GDN.inputs(place)
    assert drop_in(**inputs)[1] is None
    found = with_gradients(drop_in, inputs, output_final_state=True)
    assert_within_limits(found, with_gradients(GDN.exactly, inputs))


@both
@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_activations_in_the_kernel(place, drop_in, doubled, biased):
    def expected(g, beta, A_log, dt_bias=0, **others):  # noqa: N803
        g, beta = -A_log.exp() * softplus(g + dt_bias), (1 + doubled) * beta.sigmoid()
        return GDN.exactly(g=g, beta=beta, **others, scale=0.3, normalize_qk=True)

    inputs = GDN.inputs(place)
    inputs["k"] = 5 * inputs["k"]
    for name in ("A_log", "dt_bias")[: 1 + biased]:
        inputs[name] = (torch.randn(4, device=place) - 1).requires_grad_()
    flags = ("use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "use_qk_l2norm_in_kernel")
    options = dict.fromkeys((*flags, "output_final_state"), True)
    found = with_gradients(drop_in, inputs, scale=0.3, allow_neg_eigval=doubled, **options)
    assert_within_limits(found, with_gradients(expected, inputs))


@both
@pytest.mark.filterwarnings("ignore:`transpose_state_layout` is deprecated")
@pytest.mark.parametrize("keyword", ["state_v_first", "transpose_state_layout"])
def test_values_first_in_a_bfloat16_state(place, drop_in, keyword):
    inputs = GDN.inputs(place)
    state = inputs.pop("initial_state").bfloat16()
    found = drop_in(**inputs, initial_state=state.mT, output_final_state=True, **{keyword: True})
    output, final = GDN(**inputs, initial_state=state.float())
    torch.testing.assert_close(found, (output, final.mT))


@both
@pytest.mark.parametrize("value", [False, True])
def test_the_former_name_of_state_v_first_warns(drop_in, value):
    *rows, _ = GDN.inputs("cpu").values()
    inputs = dict(zip(("q", "k", "v", "g", "beta"), rows, strict=True), output_final_state=True)
    with pytest.warns(DeprecationWarning, match="transpose_state_layout.*state_v_first") as caught:
        found = drop_in(**inputs, transpose_state_layout=value)
    assert [warning.filename for warning in caught] == [__file__]
    assert_identical(found, drop_in(**inputs, state_v_first=value))


@both
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_nothing(place, drop_in, compiled):
    torch.compiler.reset()
    inputs = GDN.inputs(place)
    function = torch.compile(drop_in, fullgraph=True, backend="aot_eager") if compiled else drop_in
    with torch.autocast(place, torch.bfloat16):
        found = with_gradients(function, inputs, output_final_state=True)
        assert torch.is_autocast_enabled(place)
    assert found["result 0"].dtype == torch.float32
    assert_within_limits(found, with_gradients(GDN.exactly, inputs))


@both
@pytest.mark.parametrize(
    "types", ["float32 float32 float16", "bfloat16 float32 float32", "float16 float16 bfloat16"]
)
def test_q_k_and_v_of_different_types(place, drop_in, types):
    inputs = GDN.inputs(place)
    for name, dtype in zip("qkv", types.split(), strict=True):
        inputs[name] = inputs[name].detach().to(getattr(torch, dtype)).requires_grad_()
    found = with_gradients(drop_in, inputs, output_final_state=True)
    leader = inputs["q" if drop_in is chunk_gated_delta_rule else "v"]
    assert (found["result 0"].dtype, found["result 1"].dtype) == (leader.dtype, torch.float32)
    for name, expected in with_gradients(GDN.exactly, inputs).items():
        # The work is done in float32, so a 16-bit result is only rounded.
        limit = max(torch.finfo(found[name].dtype).eps, 5e-4 if name in ("g", "beta") else 1e-4)
        assert error(found[name], expected) <= limit, name


@both
def test_packed_sequences_and_hints(place, drop_in):
    inputs, offsets = GDN.inputs(place), torch.tensor([0, 19, 38], device=place)
    expected = drop_in(**inputs, output_final_state=True)
    rows = {name: x.flatten(0, 1)[None] if x.shape[1] == 19 else x for name, x in inputs.items()}
    hints = {"cu_seqlens_cpu": offsets.cpu(), "chunk_size": 32, "disable_recompute": True}
    output, state = drop_in(**rows, cu_seqlens=offsets, output_final_state=True, **hints)
    assert_identical((output.view(inputs["v"].shape), state), expected)


def test_no_decay_and_beta_one_by_default(place):
    q, k, v, g, *_ = GDN.inputs(place).values()
    expected = GDN(q=q, k=k, v=v, g=0 * g, beta=0 * g + 1)[0]
    torch.testing.assert_close(fused_recurrent_gated_delta_rule(q, k, v)[0], expected)


def test_decoding_leaves_the_initial_state_alone(every_path):
    inputs = GDN.inputs(every_path, torch.bfloat16, tokens=1)
    before = inputs["initial_state"].detach().clone()
    output, state = fused_recurrent_gated_delta_rule(**inputs, output_final_state=True)
    assert_identical(inputs["initial_state"], before)
    expected = GDN.exactly(**inputs)
    assert_within_limits({"result": output}, {"result": expected[0]}, torch.bfloat16)
    assert_within_limits({"result": state}, {"result": expected[1]}, torch.float32)


@both
def test_compiles_whole(place, drop_in):
    torch.compiler.reset()
    inputs = GDN.inputs(place) | {"A_log": torch.zeros(4, device=place, requires_grad=True)}
    options = {"use_gate_in_kernel": True, "output_final_state": True}
    compiled = torch.compile(drop_in, fullgraph=True, backend="aot_eager")
    found = with_gradients(compiled, inputs, **options, use_cache=True)
    torch.testing.assert_close(found, with_gradients(drop_in, inputs, **options))


@both
def test_unrelated_keywords_are_named_in_a_warning(drop_in):
    inputs = GDN.inputs("cpu")
    with pytest.warns(UserWarning, match="use_cache: no option") as caught:
        output, _ = drop_in(**inputs, use_cache=True, position_ids=None)
    assert [warning.filename for warning in caught] == [__file__]
    assert_identical(output, drop_in(**inputs)[0])


@both
@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"cp_context": object()}, NotImplementedError, "cp_context"),
        ({"return_intermediate_states": True}, NotImplementedError, "return_intermediate_states"),
        ({"head_first": True}, NotImplementedError, "head_first"),
        ({"gk": torch.zeros(2, 19, 4, 32)}, NotImplementedError, "gk"),
        ({"gv": torch.zeros(2, 19, 4, 48)}, NotImplementedError, "gv"),
        ({"inplace_final_state": True}, NotImplementedError, "inplace_final_state"),
        ({"beta": torch.ones(2, 19, 4, 48)}, ValueError, "beta: expected shape"),
        ({"v": torch.ones(2, 19, 4, 48, dtype=torch.int32)}, TypeError, "v: .*got int32"),
        ({"allow_neg_eigval": True}, ValueError, "use_beta_sigmoid_in_kernel"),
        ({"use_gate_in_kernel": True}, TypeError, "A_log: expected a tensor"),
        ({"use_gate_in_kernel": True, "A_log": torch.ones(1)}, ValueError, "A_log: expected shape"),
        ({"state_v_first": True, "transpose_state_layout": True}, ValueError, "got both"),
        ({"cu_seqlens": torch.tensor([0, 19])}, ValueError, "expected B = 1"),
    ],
)
def test_refused(drop_in, options, kind, message):
    with pytest.raises(kind, match=message):
        drop_in(**GDN.inputs("cpu") | options)
