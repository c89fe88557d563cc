"""The inputs that a piece's convolution takes from earlier ranks, and their gradients' way back.

Each rank sends a window of W-1 tokens: its last inputs, or the gradient of its history. A history
may span several pieces that are shorter than that.
"""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from dragonrt.torch.ranks.piece import Piece


class ShareHistory(torch.autograd.Function):  # type: ignore[misc]
    """From x [B,T,C] to x and the histories [N,C,W-1] of the piece's sequences, None for zeros.

    x passes through, so that the few gradients from later ranks are added to the layer's own in
    place. Autograd would add two arrays of full size.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, piece: Piece, width: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.piece, ctx.width = piece, width
        ctx.set_materialize_grads(False)
        last, kept = _window(x, width), min(width, x.shape[1])
        last[:, width - kept :] = x[:, x.shape[1] - kept :]
        windows = piece.group.gather(last)
        if not piece.incoming:
            return x.detach(), None
        history = _window(x, width)
        for rank in piece.earlier_ranks:
            if lent := _lent(piece, rank, piece.group.rank, width):
                source = _counted_from(piece.cuts[rank + 1] - width, lent)
                history[:, _counted_from(piece.start - width, lent)] = windows[rank, :, source]
        return x.detach(), piece.for_sequences(history.mT)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(
        ctx: Any, grad_x: torch.Tensor, grad_histories: torch.Tensor | None
    ) -> tuple[torch.Tensor, None, None]:
        piece, width = ctx.piece, ctx.width
        own = _window(grad_x, width) if grad_histories is None else grad_histories[: len(grad_x)].mT
        windows = piece.group.gather(own)
        for rank in piece.later_ranks:
            if lent := _lent(piece, piece.group.rank, rank, width):
                source = _counted_from(piece.cuts[rank] - width, lent)
                grad_x[:, _counted_from(piece.start, lent)] += windows[rank, :, source]
        return grad_x, None, None


def _window(x: torch.Tensor, width: int) -> torch.Tensor:
    return x.new_zeros(len(x), width, x.shape[2])


def _lent(piece: Piece, lender: int, borrower: int, width: int) -> range:
    """The tokens of one rank in the history of a later one, with which it shares a sequence."""
    cut = piece.cuts[borrower]
    first = max(cut - width, piece.across(cut).start, piece.cuts[lender])
    return range(first, piece.cuts[lender + 1])


def _counted_from(origin: int, tokens: range) -> slice:
    return slice(tokens.start - origin, tokens.stop - origin)
