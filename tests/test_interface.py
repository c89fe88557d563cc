"""The public names, their parameters and results, which callers rely on, and their docstrings."""

import typing

import pytest

import dragonrt
from dragonrt.runtime.module import Kernel
from tests.interface import names_a_shape, own_docstring, parameters, public

PUBLIC = public(dragonrt) | public(dragonrt.lowbit) | {"Kernel.launch": Kernel.launch}

_GDN = (
    "scale=None initial_state=None cu_seqlens=None normalize_qk=False head_map='grouped' "
    "state_layout='kv' precision='highest' algorithm='auto'"
)
_PRODUCT = "algorithm='auto' out=None out_dtype=None stream=None"
_GRADIENT = "precision='highest' algorithm='auto' stream=None"

ON_ARRAYS = {
    "gated_delta_rule": (
        f"q k v g beta * {_GDN} split_sequence=False return_state=True out=None state_out=None "
        "stream=None"
    ),
    "gated_delta_rule_backward": (
        f"q k v g beta grad_output * grad_state=None {_GDN} split_sequence=False stream=None"
    ),
    "gated_delta_rule_step": (
        "q k v g beta state * slots=None write_slots=None a_log=None dt_bias=None z=None "
        "gamma=None eps=1e-06 gate='silu' scale=None normalize_qk=False head_map='grouped' "
        "state_layout='kv' out=None stream=None"
    ),
    "gdn_recurrence": (
        "state h g beta z gamma * eps=1e-05 gate='sigmoid' head_map='cyclic' precision='highest' "
        "algorithm='auto' out=None out16=None stream=None"
    ),
    "gdn_conv": (
        "x weight history * key_heads head_size eps=1e-05 bias=None cu_seqlens=None slots=None "
        "write_slots=None out=None stream=None"
    ),
    "BDHLayer": "encoder encoder_v decoder * theta=65536.0",
    "BDHLayer.forward": (
        "x * rho=None position=None dropout=0.0 seed=None return_state=True out=None rho_out=None "
        "stream=None"
    ),
    "BDHLayer.backward": (
        "x grad_output * rho=None position=None dropout=0.0 seed=None grad_rho=None stream=None"
    ),
    "DeltaLayer": (
        "conv_weight a_log dt_bias gamma * key_heads conv_bias=None gate='silu' eps=1e-06 "
        "beta_scale=1.0 lower_bound=None head_map='grouped' precision='highest' algorithm='auto'"
    ),
    "DeltaLayer.forward": (
        "x a b z * cu_seqlens=None history=None initial_state=None split_sequence=False "
        "return_state=True out=None stream=None"
    ),
    "DeltaLayer.backward": (
        "x a b z grad_output * cu_seqlens=None history=None initial_state=None grad_history=None "
        "grad_state=None split_sequence=False stream=None"
    ),
    "DeltaLayer.new_pool": "size * dtype='float32' stream=None",
    "DeltaLayer.prefill": (
        "x a b z pool * slots=None cu_seqlens=None write_slots=None fresh=None "
        "split_sequence=False out=None stream=None"
    ),
    "DeltaLayer.step": "x a b z pool * slots=None write_slots=None out=None stream=None",
    "StatePool": "history state * state_layout='kv'",
    "StatePool.read": "slots * stream=None",
    "StatePool.write": "slots history state * stream=None",
    "StatePool.rewind": "slots tokens * stream=None",
    "gdn_gates": "a b a_log dt_bias * stream=None",
    "recurrent_attention": (
        "query value * decay=None rho=None precision='highest' return_state=True out=None "
        "rho_out=None stream=None"
    ),
    "recurrent_attention_backward": (
        "query value grad_context * decay=None rho=None grad_rho=None precision='highest' "
        "stream=None"
    ),
    "rwkv8": (
        "query value decay * rho=None rho_norm=None precision='highest' return_state=True "
        "out=None rho_out=None rho_norm_out=None stream=None"
    ),
    "rwkv8_backward": (
        "query value decay grad_context * rho=None rho_norm=None grad_rho=None "
        "grad_rho_norm=None precision='highest' stream=None"
    ),
    "MatmulPlan": "m n k dtype='bfloat16' out_dtype=None",
    "MatmulPlan.execute": "a b c alpha=1.0 beta=0.0 stream=None",
    "Quantized": "codes scale",
    "PackedState": "codes scales shape block",
    "quantize": "x format='int8' * calibration='max' per_token=False scale=None stream=None",
    "dequantize": "q * stream=None",
    "pack_i8x4": "codes axis=-1 * stream=None",
    "unpack_i8x4": "words length axis=-1 * stream=None",
    "pack_state": "rho block=32 * stream=None",
    "unpack_state": "packed * stream=None",
    "lowrank_projection": f"x w * relu_threshold=None {_PRODUCT}",
    "decoder_tail": f"y u * {_PRODUCT}",
    "lowrank_grad_input": f"grad w input_heads * {_GRADIENT}",
    "lowrank_grad_weight": f"x grad * {_GRADIENT}",
    "decoder_tail_grad_input": f"grad u heads * {_GRADIENT}",
    "decoder_tail_grad_weight": f"y grad * {_GRADIENT}",
    "prepare_lowrank_weight": "w * stream=None",
    "prepare_decoder_weight": "u heads * stream=None",
    "lowrank_dp4a": "x_words w_words sa sw * out=None stream=None",
    "decoder_tail_dp4a": "y_words u_words sa sw * out=None stream=None",
}
SIGNATURES = ON_ARRAYS | {
    "arch": "device=None",
    "capture": "stream=None",
    "compile": "path=None * source=None arch=None **values",
    "Graph.launch": "stream=None",
    "Graph.close": "",
    "Kernel.launch": "grid block *args shared_bytes=0 stream=None",
}
# Users get these from dragonrt, and never make one.
RECEIVED = {"Arch", "CompileError", "GpuUnavailableError", "Graph", "PreparedWeight"}

RESULTS = {
    "gated_delta_rule": "output state",
    "gated_delta_rule_backward": "q k v g beta initial_state",
    "gdn_recurrence": "y y16",
    "gdn_gates": "g beta",
    "StatePool.read": "history state",
    "DeltaLayer.forward": "output history state",
    "DeltaLayer.backward": (
        "x a b z conv_weight conv_bias a_log dt_bias gamma history initial_state"
    ),
    "recurrent_attention": "context rho",
    "recurrent_attention_backward": "query value decay rho",
    "rwkv8": "context rho rho_norm",
    "rwkv8_backward": "query value decay rho rho_norm",
}


def test_every_public_name_is_held():
    assert {name for name in PUBLIC.keys() - SIGNATURES if "." not in name} == RECEIVED


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert parameters(PUBLIC[name]) == SIGNATURES[name]


@pytest.mark.parametrize("name", RESULTS)
def test_result_fields(name):
    assert " ".join(typing.get_type_hints(PUBLIC[name])["return"]._fields) == RESULTS[name]


def test_every_public_name_has_a_docstring():
    # Arch's methods serve the package; the manual lists only its attributes.
    wanted = {name: x for name, x in PUBLIC.items() if not name.startswith("Arch.")}
    assert [name for name, x in wanted.items() if not own_docstring(x)] == []


def test_docstrings_give_the_shapes_of_arrays():
    assert [name for name in ON_ARRAYS if not names_a_shape(PUBLIC[name])] == []
