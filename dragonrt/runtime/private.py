"""Every private name of another library that dragonrt uses, each with its reason.

PyTorch's are looked up in the module that the caller passes, so that this one never imports it.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

# Every call looks for two variables, and a miss in os.environ takes ten times as long as here.
RAW_ENVIRONMENT: dict[Any, Any] | None = getattr(os.environ, "_data", None)

# Whether a CuPy array is dense. Its `strides` and `flags` are built anew at each use, which would
# make a decoding step a tenth slower.
CUPY_IS_DENSE = "_c_contiguous"

# Where accelerate keeps a module's hook, which loads offloaded weights, and the forward method that
# the module had before. It has no public way to reach either.
ACCELERATE_HOOK, ACCELERATE_FORWARD = "_hf_hook", "_old_forward"

# The kind of attention that a model of transformers runs. Its setter is public, but no getter.
TRANSFORMERS_ATTENTION = "_attn_implementation"


def torch_stream_getter(torch: Any) -> Callable[[int], int]:
    """From a card to its current stream. `torch.cuda.current_stream` takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream  # type: ignore[no-any-return]


def torch_below_autograd(torch: Any) -> Callable[[], AbstractContextManager[None]]:
    """An operator's autograd kernel has no public way to call the kernel beneath it."""
    return torch._C._AutoDispatchBelowAutograd  # type: ignore[no-any-return]


def torch_hidden_from_compiler(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import the compiler, for seconds, unasked."""
    return torch._disable_dynamo(function)  # type: ignore[no-any-return]


def torch_is_watched(torch: Any) -> bool:
    """Whether a dispatch mode or the JIT's tracer must see each operator. No public call says."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def torch_in_forward_mode(torch: Any) -> bool:
    """Whether a tensor may carry a tangent. The public way asks each tensor, at 1 us apiece."""
    return torch.autograd.forward_ad._current_level >= 0  # type: ignore[no-any-return]


# The headers that CuPy ships and gives to every RawModule: CUB, Thrust and cuda/std, and its own.
# Compiling without CuPy needs the same ones, and its functions that list them change by release.
CUPY_HEADER_FOLDER = "_core/include"
CUPY_CCCL_FOLDERS = tuple(
    f"{CUPY_HEADER_FOLDER}/cupy/_cccl/{library}" for library in ("cub", "thrust", "libcudacxx")
)
