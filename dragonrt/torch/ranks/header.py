"""The exchange that begins a call. It gives each rank its piece, or raises on every rank.

A rank that raised on its own would leave the others waiting, so it first tells them why.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from dragonrt.ops.gdn import validate
from dragonrt.runtime.dtypes import dtype_from_torch
from dragonrt.torch.arguments import offsets_tensor, wants_gradients
from dragonrt.torch.operators import Operator
from dragonrt.torch.ranks.group import Group
from dragonrt.torch.ranks.piece import Piece

_BY_TOKEN = "q", "k", "v", "g", "beta", "x", "a", "b", "z"
_STATES = "history", "initial_state"
_ANY_LENGTH = 2**63


class Header(NamedTuple):
    tokens: int
    text_bytes: int
    digest: int  # of the text, which is sent only to explain an error


def agree(
    process_group: Any,
    first_argument: object,
    operator: Operator,
    checked: Callable[[], Sequence[Any]],
    cu_seqlens: object,
) -> tuple[Piece, Sequence[Any]]:
    """`checked` gives the operator's arguments without offsets, or raises. They are returned."""
    group = Group(process_group, first_argument)
    try:
        arguments = checked()
        named = dict(zip(operator.fields, arguments, strict=True))
        offsets = _host_offsets(cu_seqlens)
        _check(operator, named, packed=offsets is not None)
        description = _description(named) | {"cu_seqlens": offsets}
    except Exception as error:
        _exchange(group, 0, {"error": f"{type(error).__name__}: {error}"})
        raise
    headers, descriptions = _exchange(group, arguments[0].shape[1], description)
    if descriptions:
        raise ValueError(_disagreement(descriptions))
    cuts = [0, *accumulate(header.tokens for header in headers)]
    if offsets and offsets[-1] > cuts[-1]:
        raise ValueError(
            f"cu_seqlens: expected to end by the {cuts[-1]} tokens of all ranks, got {offsets[-1]}"
        )
    return Piece(group, cuts, offsets or [0, cuts[-1]]), arguments


def _host_offsets(cu_seqlens: object) -> list[int] | None:
    if (offsets := offsets_tensor(cu_seqlens)) is None:
        return None
    return list(validate.host_offsets(np.array(offsets.tolist()), _ANY_LENGTH).tolist())


def _check(operator: Operator, named: Mapping[str, Any], packed: bool) -> None:
    for name, x in named.items():
        if name in _STATES and x is not None:
            raise ValueError(
                f"{name}: expected None with a group, where sequences start from zeros"
            )
        if torch.is_tensor(x) and not (x.is_cpu or x.is_cuda):
            raise TypeError(
                f"{name}: expected a CPU or CUDA tensor with a group, got one on {x.device}"
            )
    # Any offsets will do to check the rest, before those of the piece are known.
    offsets = offsets_tensor([0, 0] if packed else None)
    operator.plan(*{**named, "cu_seqlens": offsets}.values())


def _description(named: Mapping[str, Any]) -> dict[str, Any]:
    """All that the ranks must agree on."""
    tensors = {name: x for name, x in named.items() if torch.is_tensor(x)}
    tracked = [name for name in tensors if wants_gradients(tensors[name])]
    return {
        "the tensors that they pass": ", ".join(tensors),
        # A rank without a backward pass would leave the others waiting in theirs.
        "what requires gradients": ", ".join(tracked) or "nothing",
        **{name: _shape_and_type(name, x) for name, x in tensors.items()},
        **{name: repr(x) for name, x in named.items() if name not in tensors},
    }


def _shape_and_type(name: str, x: torch.Tensor) -> str:
    sizes = ["T" if axis == 1 and name in _BY_TOKEN else str(n) for axis, n in enumerate(x.shape)]
    return f"{x.device.type} {dtype_from_torch(x.dtype)} [{','.join(sizes)}]"


def _exchange(
    group: Group, tokens: int, description: Mapping[str, Any]
) -> tuple[list[Header], list[dict[str, Any]]]:
    """Every rank's header and, only if they differ, every rank's description."""
    text = json.dumps(description).encode()
    digest = int.from_bytes(hashlib.sha256(text).digest()[:8], signed=True)
    own = torch.tensor(Header(tokens, len(text), digest), device="cpu")
    headers = [Header(*row) for row in group.gather(own).tolist()]
    if all(header.digest == digest for header in headers):
        return headers, []
    padded = bytearray(text.ljust(max(header.text_bytes for header in headers)))
    texts = group.gather(torch.frombuffer(padded, dtype=torch.uint8))
    return headers, [json.loads(bytes(row)) for row in texts.tolist()]


def _disagreement(descriptions: Sequence[Mapping[str, Any]]) -> str:
    for rank, description in enumerate(descriptions):
        if "error" in description:
            return f"group: rank {rank} raised {description['error']}"
    first = descriptions[0]
    rank, other = next((rank, x) for rank, x in enumerate(descriptions) if x != first)
    name = next(name for name in first if first[name] != other.get(name))
    pair: Sequence[Any] = first[name], other.get(name)
    if name == "cu_seqlens" and all(pair):  # they may be thousands
        entries = enumerate(zip_longest(*pair, fillvalue="no such entry"))
        name, pair = next((f"cu_seqlens[{i}]", x) for i, x in entries if x[0] != x[1])
    elif name == "cu_seqlens":
        pair = tuple(x and f"{len(x)} offsets" for x in pair)
    return (
        f"group: the ranks disagree on {name}: rank 0 has {pair[0]}, and rank {rank} has {pair[1]}"
    )
