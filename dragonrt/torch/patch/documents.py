"""Where the packed documents of a forward pass begin, as offsets into its rows laid end to end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from dragonrt.runtime import private
from dragonrt.torch.arguments import offsets_tensor

# A model hands its keywords on to every layer, and a checkpoint keeps them for the backward pass.
KEYWORD = "dragonrt_documents"


class Documents:
    """What a model found for all its layers. Being no tuple, it passes FSDP's hooks uncopied."""

    def __init__(self, offsets: torch.Tensor | None) -> None:
        self.offsets = offsets  # None if each row is one document


def of_model(
    config: Any, arguments: dict[str, Any], has_cache: bool, attention_reads_positions: bool
) -> Documents:
    """From the arguments of a model's forward pass, with at most one read on the host."""
    tokens = arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if tokens is None or tokens.ndim < 2 or arguments.get("cu_seq_lens_q") is not None:
        return Documents(None)  # the layers are handed the offsets themselves
    if arguments.get("seq_idx") is not None:
        return Documents(_from_indices(arguments["seq_idx"], tokens))
    positions = arguments.get("position_ids")
    if positions is None or not attention_reads_positions or tokens.shape[1] < 2:
        return Documents(None)
    if positions.ndim == 3:  # the text's positions, if any, come before the three of images
        if positions.shape[0] == 3:
            return Documents(None)
        positions = positions[0]
    positions, mask = positions.expand(tokens.shape[0], -1), arguments.get("attention_mask")
    if "flash" in (getattr(config, private.TRANSFORMERS_ATTENTION) or ""):
        starts = _starts_of_flash_attention(positions, mask)
    else:
        starts = None if has_cache else _starts_of_masked_attention(positions, mask)
    return Documents(None if starts is None else _offsets("position_ids", starts))


def of_layer(keywords: dict[str, Any], hidden: torch.Tensor) -> torch.Tensor | None:
    """The offsets for a layer that got these keywords, from a model or from another caller."""
    offsets = offsets_tensor(keywords.get("cu_seq_lens_q"))
    if offsets is None and KEYWORD in keywords:
        offsets = keywords[KEYWORD].offsets
    elif offsets is None and keywords.get("seq_idx") is not None:
        offsets = _from_indices(keywords["seq_idx"], hidden)
    # A model's layers may lie on several cards. Offsets on the host are checked there.
    return offsets.to(hidden.device) if offsets is not None and offsets.is_cuda else offsets


def in_one_row(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """From [B,T,...] to [1,B*T,...], which the offsets refer to."""
    return [x.flatten(0, 1)[None] for x in tensors]


def containing(offsets: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The document of each of these tokens. Those past the last offset count as in the last."""
    offsets = offsets.to(tokens)
    return torch.searchsorted(offsets[1:-1], torch.minimum(tokens, offsets[-1] - 1), right=True)


def _from_indices(seq_idx: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor | None:
    if seq_idx.shape != tokens.shape[:2]:
        raise ValueError(
            f"seq_idx: expected shape [B,T] = {list(tokens.shape[:2])}, got {list(seq_idx.shape)}"
        )
    return _offsets("seq_idx", seq_idx.diff() != 0) if seq_idx.shape[1] > 1 else None


def _starts_of_masked_attention(positions: torch.Tensor, mask: Any) -> torch.Tensor | None:
    """transformers' own mask ends a document wherever the positions do not count on."""
    if mask is None:
        return positions.diff() != 1
    if not torch.is_tensor(mask) or mask.ndim != 4 or mask.shape[2] != mask.shape[3]:
        return None
    # The caller's mask is used as it is, so it must also hide the token before.
    previous = mask[:, 0].diagonal(-1, 1, 2).to(positions.device)
    return (positions.diff() != 1) & (previous < 0 if mask.is_floating_point() else previous == 0)


def _starts_of_flash_attention(positions: torch.Tensor, mask: Any) -> torch.Tensor | None:
    """It begins a document at each lowest position, in a single row without padding."""
    if positions.shape[0] != 1 or not (mask is None or torch.is_tensor(mask)):
        return None
    starts = positions[:, 1:] == positions.min()
    return starts if mask is None else starts & mask.bool().all().to(starts.device)


def _offsets(source: str, starts: torch.Tensor) -> torch.Tensor | None:
    """`starts` [B,T-1] says which tokens begin a document, beside the first of each row."""
    compiling = torch.compiler.is_compiling()
    if starts.is_meta:
        return None
    if not compiling and starts.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"{source}: a graph capture cannot count the documents; pass their offsets as "
            "cu_seq_lens_q, in a tensor on the GPU"
        )
    marks = pad(pad(starts, (1, 0), value=True).flatten(), (0, 1), value=True)
    offsets = marks.nonzero()[:, 0]
    return offsets if compiling or len(offsets) > len(starts) + 1 else None
