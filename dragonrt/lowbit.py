"""Low-bit projections: quantisers, int8 products with their gradients, and packed states."""

from dragonrt.ops.lowbit.forward import (
    decoder_tail,
    decoder_tail_dp4a,
    lowrank_dp4a,
    lowrank_projection,
)
from dragonrt.ops.lowbit.gradients import (
    decoder_tail_grad_input,
    decoder_tail_grad_weight,
    lowrank_grad_input,
    lowrank_grad_weight,
)
from dragonrt.ops.lowbit.operands import PackedState, Quantized
from dragonrt.ops.lowbit.quantize import dequantize, quantize
from dragonrt.ops.lowbit.state import pack_state, unpack_state
from dragonrt.ops.lowbit.weights import (
    PreparedWeight,
    prepare_decoder_weight,
    prepare_lowrank_weight,
)
from dragonrt.ops.lowbit.words import pack_i8x4, unpack_i8x4

__all__ = [
    "PackedState",
    "PreparedWeight",
    "Quantized",
    "decoder_tail",
    "decoder_tail_dp4a",
    "decoder_tail_grad_input",
    "decoder_tail_grad_weight",
    "dequantize",
    "lowrank_dp4a",
    "lowrank_grad_input",
    "lowrank_grad_weight",
    "lowrank_projection",
    "pack_i8x4",
    "pack_state",
    "prepare_decoder_weight",
    "prepare_lowrank_weight",
    "quantize",
    "unpack_i8x4",
    "unpack_state",
]

# Pickles name a class by its module, and stored ones must outlive any move of the private one.
Quantized.__module__ = PackedState.__module__ = __name__
