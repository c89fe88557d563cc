"""The Dragon Hatchling layer in plain PyTorch, with attention as a masked square of scores."""

import torch
from torch.nn.functional import layer_norm, relu


def norm(x: torch.Tensor) -> torch.Tensor:
    return layer_norm(x, x.shape[-1:])


def rope_tables(
    tokens: int, neurons: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    steps = torch.arange(0, neurons, 2, device=device, dtype=torch.float64)
    angles = torch.arange(tokens, device=device)[:, None] * 65536 ** (-steps / neurons)
    return angles.cos(), angles.sin()


def layer(
    x: torch.Tensor,
    encoder: torch.Tensor,
    encoder_v: torch.Tensor,
    decoder: torch.Tensor,
    tables: tuple[torch.Tensor, torch.Tensor],
    dropout: float = 0.0,
) -> torch.Tensor:
    fired = relu(x[:, None] @ encoder)
    (cos, sin), (u, w) = (y.to(x.dtype) for y in tables), fired.unflatten(3, (-1, 2)).unbind(4)
    query = torch.stack([u * cos - w * sin, w * cos + u * sin], 4).flatten(3)
    context = (query @ query.mT).tril(-1) @ x[:, None]
    gated = torch.nn.functional.dropout(fired * relu(norm(context) @ encoder_v), dropout)
    return norm(x + norm(gated.transpose(1, 2).flatten(2) @ decoder))
