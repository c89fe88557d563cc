"""What the public functions do to their arguments before an operator gets them."""

import torch


def check_tensors(required: dict[str, object], **optional: object) -> None:
    """The operators check everything else."""
    for name, x in (*required.items(), *optional.items()):
        if not isinstance(x, torch.Tensor) and (x is not None or name in required):
            raise TypeError(f"{name}: expected a tensor, got {type(x).__name__}")


def autocast_type(x: torch.Tensor) -> torch.dtype | None:
    """What autocast asks for on the tensor's device; None if it is off."""
    kind = x.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def cast(dtype: torch.dtype | None, *activations: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """As autocast does, which leaves float64 and integers alone."""
    if dtype is None:
        return activations
    narrow = torch.float32, torch.float16, torch.bfloat16
    return tuple([x.to(dtype) if x.dtype in narrow else x for x in activations])


def offsets_tensor(cu_seqlens: object) -> torch.Tensor | None:
    if cu_seqlens is None or isinstance(cu_seqlens, torch.Tensor):
        return cu_seqlens
    try:
        return torch.tensor(cu_seqlens, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"cu_seqlens: expected a tensor or a list of integers, got {cu_seqlens!r}"
        ) from None
