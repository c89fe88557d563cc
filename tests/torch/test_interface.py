"""The public names of `dragonrt.torch`. The drop-ins' own tests hold their parameters."""

import re

import pytest

import dragonrt.torch
from tests.interface import names_a_shape, own_docstring, parameters, public
from tests.test_interface import ON_ARRAYS

PUBLIC = public(dragonrt.torch)

_QUANTISED = "weight * weight_format='ternary' calibration='max' precision='highest'"
ON_TENSORS = {
    **{
        name: re.sub(r" (stream|\w*out)=None", "", signature).removesuffix(" *")
        for name, signature in ON_ARRAYS.items()
        if re.fullmatch(
            r"gated_delta_rule|recurrent_attention|rwkv8|(BDHLayer|DeltaLayer|StatePool).*", name
        )
        and not name.endswith("backward")
    },
    "lowrank_projection": f"x {_QUANTISED}",
    "decoder_tail": f"y {_QUANTISED}",
}
ON_TENSORS |= {
    name: f"{ON_TENSORS[name]} group=None" for name in ("gated_delta_rule", "DeltaLayer.forward")
}
SIGNATURES = ON_TENSORS | {
    "patch_transformers": "* split_sequence=False",
    "Patch": "",
    "Patch.undo": "",
}
DROP_INS = {
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_kda",
    "causal_conv1d",
    "rms_norm_gated",
}


def test_every_public_name_is_held():
    assert PUBLIC.keys() == SIGNATURES.keys() | DROP_INS


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert parameters(PUBLIC[name]) == SIGNATURES[name]


def test_every_public_name_has_a_docstring():
    assert [name for name, x in PUBLIC.items() if not own_docstring(x)] == []


def test_docstrings_give_the_shapes_of_tensors():
    assert [name for name in (*ON_TENSORS, *DROP_INS) if not names_a_shape(PUBLIC[name])] == []
