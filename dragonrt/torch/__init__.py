"""The operations on PyTorch's tensors, with autograd, and drop-ins for FLA and transformers."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    from dragonrt.runtime.install import extra_command

    message = f"dragonrt.torch needs PyTorch. Run {extra_command('torch')}"
    raise ModuleNotFoundError(message, name="torch") from None

from dragonrt.torch.bdh import BDHLayer
from dragonrt.torch.dragon import recurrent_attention, rwkv8
from dragonrt.torch.fla import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from dragonrt.torch.fla_modules import causal_conv1d, rms_norm_gated
from dragonrt.torch.gdn import gated_delta_rule
from dragonrt.torch.layer import DeltaLayer
from dragonrt.torch.lowbit import decoder_tail, lowrank_projection
from dragonrt.torch.patch import Patch, patch_transformers
from dragonrt.torch.pool import StatePool

__all__ = [
    "BDHLayer",
    "DeltaLayer",
    "Patch",
    "StatePool",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "decoder_tail",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "gated_delta_rule",
    "lowrank_projection",
    "patch_transformers",
    "recurrent_attention",
    "rms_norm_gated",
    "rwkv8",
]
