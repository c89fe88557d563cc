"""A decay for each channel: the rule, the layer, and the drop-ins for FLA's KDA."""

import pytest
import torch
from torch.nn.functional import softplus

from dragonrt.torch import chunk_gated_delta_rule, chunk_kda, fused_recurrent_kda
from tests.interface import parameters
from tests.torch.cases import (
    GDN,
    KDA,
    KDA_LAYER,
    assert_identical,
    assert_within_limits,
    with_gradients,
)

both = pytest.mark.parametrize("drop_in", [chunk_kda, fused_recurrent_kda], ids=["chunk", "fused"])

# Of fla-core 0.6.2.
SIGNATURES = {
    chunk_kda: (
        "q k v g beta scale=None initial_state=None output_final_state=False "
        "use_qk_l2norm_in_kernel=False use_gate_in_kernel=False use_beta_sigmoid_in_kernel=False "
        "allow_neg_eigval=False safe_gate=False lower_bound=None disable_recompute=False "
        "return_intermediate_states=False state_v_first=False cu_seqlens=None cu_seqlens_cpu=None "
        "cp_context=None use_graph=False max_num_seqs=None **kwargs"
    ),
    fused_recurrent_kda: (
        "q k v g beta A_log=None dt_bias=None scale=None initial_state=None "
        "output_final_state=False use_qk_l2norm_in_kernel=False use_gate_in_kernel=False "
        "use_beta_sigmoid_in_kernel=False allow_neg_eigval=False lower_bound=None "
        "state_v_first=False cu_seqlens=None **kwargs"
    ),
}


def test_the_rule(every_path):
    inputs = KDA.inputs(every_path, torch.bfloat16)
    found, expected = (with_gradients(f, inputs, normalize_qk=True) for f in (KDA, KDA.exactly))
    assert_within_limits(found, expected, torch.bfloat16)


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_the_layer(every_path, lower_bound):
    inputs = KDA_LAYER.inputs(every_path, torch.bfloat16)
    options = {"gate": "sigmoid", "lower_bound": lower_bound}
    found, expected = (with_gradients(f, inputs, **options) for f in (KDA_LAYER, KDA_LAYER.exactly))
    assert_within_limits(found, expected, torch.bfloat16, times=2)


@both
def test_signature(drop_in):
    assert parameters(drop_in) == SIGNATURES[drop_in]


@both
def test_defaults(place, drop_in):
    inputs = KDA.inputs(place)
    assert drop_in(**inputs)[1] is None
    found = with_gradients(drop_in, inputs, output_final_state=True)
    assert_within_limits(found, with_gradients(KDA.exactly, inputs))


@both
@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize("weights", [(), ("A_log",), ("A_log", "dt_bias")], ids=len)
def test_the_gate_in_the_kernel(place, drop_in, lower_bound, weights):
    def expected(g, A_log=None, dt_bias=None, **others):  # noqa: N803
        rate = 1 if A_log is None else A_log.exp()[:, None]
        g = g if dt_bias is None else g + dt_bias.view(4, 32)
        g = -rate * softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
        return KDA.exactly(g=g, **others)

    inputs, sizes = KDA.inputs(place), {"A_log": 4, "dt_bias": 4 * 32}
    inputs |= {x: (torch.randn(sizes[x], device=place) - 1).requires_grad_() for x in weights}
    options = {"use_gate_in_kernel": True, "output_final_state": True, "lower_bound": lower_bound}
    found = with_gradients(drop_in, inputs, **options)
    assert_within_limits(found, with_gradients(expected, inputs))


@both
def test_packed_sequences_with_values_first(place, drop_in):
    inputs, offsets = KDA.inputs(place), torch.tensor([0, 19, 38], device=place)
    expected = drop_in(**inputs, output_final_state=True)
    states = {"initial_state": inputs.pop("initial_state").mT, "state_v_first": True}
    rows = {name: x.flatten(0, 1)[None] for name, x in inputs.items()}
    output, state = drop_in(**rows, **states, cu_seqlens=offsets, output_final_state=True)
    assert_identical((output.view(inputs["v"].shape), state.mT), expected)


@both
def test_compiles_whole(place, drop_in):
    torch.compiler.reset()
    inputs = KDA.inputs(place) | {"A_log": torch.zeros(4, device=place, requires_grad=True)}
    options = {"use_gate_in_kernel": True, "output_final_state": True}
    compiled = torch.compile(drop_in, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(with_gradients(f, inputs, **options) for f in (compiled, drop_in)))


@both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"g": torch.zeros(2, 19, 4)}, r"g: expected shape \[B,T,Hv,K\].*_gated_delta_rule"),
        ({"use_gate_in_kernel": True, "dt_bias": torch.ones(4)}, r"dt_bias: .*\[Hv\*K\] = \[128\]"),
        ({"use_gate_in_kernel": True, "lower_bound": 1.0}, "lower_bound: expected None or"),
    ],
)
def test_refused(drop_in, options, message):
    with pytest.raises(ValueError, match=message):
        drop_in(**KDA.inputs("cpu") | options)


def test_the_drop_in_for_a_decay_by_head_names_the_other():
    with pytest.raises(ValueError, match=r"g: expected shape \[B,T,Hv\].*_kda"):
        chunk_gated_delta_rule(**GDN.inputs("cpu") | {"g": torch.zeros(2, 19, 4, 32)})
