"""What the public functions do to their arguments before an operator gets them."""

import functools
import warnings
from collections.abc import Collection, Mapping

import torch


def check_tensors(required: dict[str, object], **optional: object) -> None:
    """The operators check everything else."""
    for name, x in required.items():
        if not isinstance(x, torch.Tensor):
            raise _no_tensor(name, x)
    for name, x in optional.items():
        if x is not None and not isinstance(x, torch.Tensor):
            raise _no_tensor(name, x)


def _no_tensor(name: str, x: object) -> TypeError:
    return TypeError(f"{name}: expected a tensor, got {type(x).__name__}")


def check_others(
    keywords: Mapping[str, object],
    operation: str,
    refused: Mapping[str, str],
    hints: Collection[str] = (),
    stacklevel: int = 3,
) -> None:
    """A drop-in's further keywords. `refused` says what to do in the place of each."""
    for name, value in keywords.items():
        if value is None or value is False or name in hints:
            continue
        if name in refused:
            raise NotImplementedError(f"{name}: not supported; {refused[name]}")
        # Models pass their own keywords along. A warning would break a compiled graph.
        if not torch.compiler.is_compiling():
            warnings.warn(f"{name}: no option of {operation}; ignored", stacklevel=stacklevel)


def wants_gradients(*tensors: torch.Tensor | None) -> bool:
    """Whether autograd would record a call on these."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def autocast_type(x: torch.Tensor) -> torch.dtype | None:
    """What autocast asks for on the tensor's device; None if it is off."""
    kind = "cuda" if x.is_cuda else x.device.type  # the second is several times slower
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def promoted(*activations: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """In the narrowest type that holds them all. Integers are left for the operator to refuse."""
    types = [x.dtype for x in activations]
    if not all(dtype.is_floating_point for dtype in types):
        return activations
    dtype = functools.reduce(torch.promote_types, types)
    return tuple([x.to(dtype) for x in activations])


def cast(dtype: torch.dtype | None, *activations: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """As autocast does, which leaves float64 and integers alone."""
    if dtype is None:
        return activations
    narrow = torch.float32, torch.float16, torch.bfloat16
    return tuple([x.to(dtype) if x.dtype in narrow else x for x in activations])


def index_tensor(name: str, x: object) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x
    try:
        return torch.tensor(x, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name}: expected a tensor or a list of integers, got {x!r}") from None


def offsets_tensor(cu_seqlens: object) -> torch.Tensor | None:
    return None if cu_seqlens is None else index_tensor("cu_seqlens", cu_seqlens)
