"""A training step of a small Qwen3.5: patched, and with FLA's and FlashQLA's kernels in it."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from bench import peers
from bench.measurement import Measurement
from dragonrt.bench.machine import Gpu
from dragonrt.bench.timing import host_time
from dragonrt.inputs.gdn import random_offsets

_CONFIG = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "use_cache": False,
}
_ATTENTION = "by_document"
_LOGITS_LIMIT = 5e-2  # both sides round every activation of four layers to bfloat16

Kernels = Callable[[], AbstractContextManager[object]]


def _attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **given: Any) -> tuple[Any, None]:
    """PyTorch's flash attention. Under a dense mask, this one layer would outweigh the rest."""
    from torch.nn.attention.varlen import varlen_attn

    k, v = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (k, v))
    packed = (x[0].transpose(0, 1) for x in (q, k, v))
    offsets, longest = given["cu_seq_lens_q"], given["max_length_q"]
    options = {"scale": given["scaling"], "window_size": (-1, 0)}
    return varlen_attn(*packed, offsets, offsets, longest, longest, **options)[None], None


@contextmanager
def _peers_kernels() -> Iterator[None]:
    """transformers takes the rule from FLA, which hands it to FlashQLA on Hopper.

    Its own convolution and norm are slower than FLA's, and the former runs across documents.
    """
    import flash_qla
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    def conv(x: Any, weight: Any, bias: Any, activation: str, **given: Any) -> Any:
        options = {"activation": activation, "cu_seqlens": given["cu_seq_lens_q"]}
        return causal_conv1d(x.mT, weight, bias, **options)[0].mT

    def rule(*qkv: Any, **given: Any) -> Any:
        names = "g", "beta", "cu_seqlens", "use_qk_l2norm_in_kernel"
        return flash_qla.chunk_gated_delta_rule(*qkv, **{name: given[name] for name in names})

    def norm(module: Any, x: Any, gate: Any) -> Any:
        return rms_norm_gated(x, gate, module.weight, None, eps=module.variance_epsilon)

    with (
        patch.multiple(modeling, causal_conv1d_fn=conv, torch_chunk_gated_delta_rule=rule),
        patch.object(modeling.Qwen3_5RMSNormGated, "forward", norm),
    ):
        yield


class Training:
    """One model and one batch, for both sides."""

    def __init__(self, tokens: int, documents: int) -> None:
        import torch
        import transformers

        transformers.AttentionInterface.register(_ATTENTION, _attention)
        config = transformers.Qwen3_5TextConfig(**_CONFIG, attn_implementation=_ATTENTION)
        offsets = random_offsets(tokens, documents)
        lengths = [end - start for start, end in pairwise(offsets)]
        torch.manual_seed(0)
        with torch.device("cuda"):
            self._model = transformers.Qwen3_5ForCausalLM(config).bfloat16()
            words = torch.randint(config.vocab_size, (1, tokens))
            positions = torch.cat([torch.arange(length) for length in lengths])[None]
            self._batch = {
                "input_ids": words,
                "labels": words.masked_fill(positions == 0, -100),
                "position_ids": positions,
                "cu_seq_lens_q": torch.tensor(offsets, dtype=torch.int32),
                "max_length_q": max(lengths),
            }
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-5, fused=True)

    def step(self) -> None:
        self._model(**self._batch).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def logits(self, kernels: Kernels) -> Any:
        with kernels():
            return self._model(**self._batch).logits.detach()


def training_step(gpu: Gpu, tokens: int, documents: int) -> Measurement:
    """On the host's clock, waiting for the card after every four steps. The sides take turns."""
    import dragonrt.torch

    training, card = Training(tokens, documents), gpu.xp.cuda.Device()
    sides: tuple[Kernels, Kernels] = dragonrt.torch.patch_transformers, _peers_kernels
    error = peers.distance(*map(training.logits, sides))

    def milliseconds(kernels: Kernels) -> float:
        def steps() -> None:
            for _ in range(4):
                training.step()
            card.synchronize()

        with kernels():
            return host_time(steps, calls=1, samples=2).ms / 4

    rounds = [list(map(milliseconds, sides)) for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    case = f"Training step of a small Qwen3.5, {tokens} tokens in {documents} documents"
    return Measurement(case, "ms", ours, "FLA around FlashQLA", theirs, error, _LOGITS_LIMIT)
