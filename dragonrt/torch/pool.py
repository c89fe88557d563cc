"""`dragonrt.torch.StatePool`."""

from collections.abc import Sequence

import torch

from dragonrt.ops.gdn.pool.operations import READ, REWIND, WRITE
from dragonrt.ops.gdn.pool.state_pool import PoolArrays, SlotContents
from dragonrt.torch.arguments import check_tensors, index_tensor
from dragonrt.torch.operators import Operator

_read, _write = Operator("pool_read", READ), Operator("pool_write", WRITE)
_rewind = Operator("pool_rewind", REWIND)


class StatePool(PoolArrays):
    """`dragonrt.StatePool` on tensors, [P,C,W-1] and [P,Hv,K,V], without gradients."""

    def read(self, slots: torch.Tensor | Sequence[int]) -> SlotContents:
        """Float32 copies of `slots` [N]: (history [N,C,W-1], state [N,Hv,K,V])."""
        return SlotContents(
            *_read.untracked(*self._arrays, index_tensor("slots", slots), self._format)
        )

    def write(
        self, slots: torch.Tensor | Sequence[int], history: torch.Tensor, state: torch.Tensor
    ) -> None:
        """Replaces the slots by `history` [N,C,W-1] and `state` [N,Hv,K,V]."""
        check_tensors({"history": history, "state": state})
        _write.untracked(*self._arrays, index_tensor("slots", slots), history, state, self._format)

    def rewind(
        self, slots: torch.Tensor | Sequence[int], tokens: torch.Tensor | Sequence[int]
    ) -> None:
        """Takes back `tokens` [N] tokens of each slot's last step, in a pool from `new_pool`."""
        indices = index_tensor("slots", slots), index_tensor("tokens", tokens)
        _rewind.untracked(*self._arrays, *indices, self._format)
