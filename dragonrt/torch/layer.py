"""`dragonrt.torch.DeltaLayer`."""

from collections.abc import Sequence
from typing import Any

import torch

from dragonrt.ops.gdn.layer.delta_layer import LayerDefinition, LayerResult
from dragonrt.ops.gdn.layer.prefill import LAYER_PREFILL
from dragonrt.ops.gdn.layer.step import LAYER_STEP
from dragonrt.ops.gdn.pool import either
from dragonrt.ops.gdn.pool.state_pool import arguments_of, with_log
from dragonrt.torch.arguments import (
    autocast_type,
    cast,
    check_tensors,
    offsets_tensor,
    wants_gradients,
)
from dragonrt.torch.gdn_operators import LAYER
from dragonrt.torch.operators import Operator
from dragonrt.torch.pool import StatePool
from dragonrt.torch.ranks.layer import layer_on_ranks

_prefill = Operator("delta_layer_prefill", LAYER_PREFILL)
_step = Operator("delta_layer_step", LAYER_STEP)


class DeltaLayer(LayerDefinition):
    """`dragonrt.DeltaLayer` on tensors, with conv_weight [C,W], a_log, dt_bias [Hv] and gamma [V].

    For a decay by channel, dt_bias is [Hv,K] and `a` [B,T,Hv,K].

    It is no `torch.nn.Module`, and owns no parameter. Making one is cheap, so a module may make one
    in each forward pass, from weights that sharding or a parametrisation has just produced.
    """

    def forward(
        self,
        x: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        z: torch.Tensor,
        *,
        cu_seqlens: torch.Tensor | Sequence[int] | None = None,
        history: torch.Tensor | None = None,
        initial_state: torch.Tensor | None = None,
        split_sequence: bool = False,
        return_state: bool = True,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> LayerResult:
        """From x [B,T,C], a, b [B,T,Hv] and z [B,T,Hv,V] to (output, history, state).

        It is differentiable in every input, weight and state, through all three results. Autocast
        casts x and z.

        With a `group`, rank r passes the r-th consecutive piece of the tokens, and `cu_seqlens` has
        the offsets in the whole. No history or state then goes in, and those returned are None.
        """

        def checked(cu_seqlens: object = None) -> tuple[Any, ...]:
            weight, bias, a_log, dt_bias, gamma = self.weights
            weights = {"conv_weight": weight, "a_log": a_log, "dt_bias": dt_bias, "gamma": gamma}
            states = {"history": history, "initial_state": initial_state}
            check_tensors({"x": x, "a": a, "b": b, "z": z, **weights}, conv_bias=bias, **states)
            cast_x, cast_z = cast(autocast_type(x), x, z)
            tensors = cast_x, a, b, cast_z, *self.weights, history, initial_state
            flags = bool(split_sequence), bool(return_state), wants_gradients(*tensors)
            return *tensors, offsets_tensor(cu_seqlens), *self._options, *flags, ""

        if group is not None:
            return LayerResult(layer_on_ranks(group, x, checked, cu_seqlens), None, None)
        return LayerResult(*LAYER.call(*checked(cu_seqlens))[:3])

    def new_pool(self, size: int, *, dtype: torch.dtype | str = "float32") -> StatePool:
        """A zeroed pool where the weights are, with P = `size` states [P,Hv,K,V] of `dtype`."""
        weight, _, a_log, dt_bias, gamma = self.weights
        check_tensors({"conv_weight": weight, "a_log": a_log, "gamma": gamma, "dt_bias": dt_bias})
        dtype = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype

        def allocate(size: int, format: str) -> torch.Tensor:
            words = either.from_text(format).record.itemsize // 4
            try:
                return weight.new_zeros(size, words, dtype=torch.float32)
            except RuntimeError as error:  # which is all that the CPU's allocator raises
                raise MemoryError from error

        shapes = [tuple(x.shape) for x in (weight, a_log, gamma, dt_bias)]
        return with_log(StatePool, *self._new_pool(size, dtype, shapes, allocate))

    def prefill(
        self,
        x: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        z: torch.Tensor,
        pool: StatePool,
        *,
        slots: torch.Tensor | None = None,
        cu_seqlens: torch.Tensor | Sequence[int] | None = None,
        write_slots: torch.Tensor | None = None,
        fresh: torch.Tensor | None = None,
        split_sequence: bool = False,
    ) -> torch.Tensor:
        """`forward` without gradients, each sequence from its slot of `slots` [N] and into it."""
        (arrays, format), (x, z) = arguments_of(pool), _activations(x, z)
        tensors = x, a, b, z, *self.weights, *arrays, slots, write_slots, fresh
        options = *self._options, bool(split_sequence), True, False, format
        return _prefill.untracked(*tensors, offsets_tensor(cu_seqlens), *options)

    def step(
        self,
        x: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        z: torch.Tensor,
        pool: StatePool,
        *,
        slots: torch.Tensor | None = None,
        write_slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The same for x [B,T,C] with up to 8 tokens a row, in float32."""
        (arrays, format), (x, z) = arguments_of(pool), _activations(x, z)
        tensors = x, a, b, z, *self.weights, *arrays, slots, write_slots
        return _step.untracked(*tensors, *self._options, False, True, False, format)


def _activations(x: torch.Tensor, z: torch.Tensor) -> tuple[torch.Tensor, ...]:
    check_tensors({"x": x, "z": z})
    return cast(autocast_type(x), x, z)
