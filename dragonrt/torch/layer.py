"""`dragonrt.torch.DeltaLayer`."""

from collections.abc import Sequence

import torch

from dragonrt.ops.gdn.layer.backward import LAYER_BACKWARD
from dragonrt.ops.gdn.layer.delta_layer import LayerDefinition, LayerResult
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.ops.gdn.layer.step import LAYER_STEP
from dragonrt.torch.arguments import autocast_type, cast, check_tensors, offsets_tensor
from dragonrt.torch.operators import Operator, recurrence

_forward = recurrence(
    "delta_layer", LAYER_FORWARD, LAYER_BACKWARD, "grad_output", "grad_history", "grad_state"
)
_step = Operator("delta_layer_step", LAYER_STEP)


class DeltaLayer(LayerDefinition):
    """`dragonrt.DeltaLayer` on tensors, with conv_weight [C,W], a_log, dt_bias [Hv] and gamma [V].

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
        return_state: bool = True,
    ) -> LayerResult:
        """From x [B,T,C], a, b [B,T,Hv] and z [B,T,Hv,V] to (output, history, state).

        It is differentiable in every input, weight and state, through all three results. Autocast
        casts x and z.
        """
        weight, bias, a_log, dt_bias, gamma = self._weights
        weights = {"conv_weight": weight, "a_log": a_log, "dt_bias": dt_bias, "gamma": gamma}
        states = {"history": history, "initial_state": initial_state}
        check_tensors({"x": x, "a": a, "b": b, "z": z, **weights}, conv_bias=bias, **states)
        x, z = cast(autocast_type(x), x, z)
        tensors = x, a, b, z, *self._weights, history, initial_state
        options = *self._options, bool(return_state), _wants_gradients(*tensors)
        return LayerResult(*_forward.call(*tensors, offsets_tensor(cu_seqlens), *options)[:3])


class DecodingLayer(DeltaLayer):
    """A layer that also decodes on another library's cache. It is not public."""

    def advance(
        self,
        x: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        z: torch.Tensor,
        history: torch.Tensor,
        state: torch.Tensor,
    ) -> torch.Tensor:
        """The output of a few tokens a row, in two launches and without gradients.

        It updates `history` [B,C,W-1] and `state` [B,Hv,K,V], of any strides and float types.
        """
        return _step.call(x, a, b, z, *self._weights, history, state, *self._options, True, False)

    def wants_gradients(self, *tensors: torch.Tensor | None) -> bool:
        """Whether autograd would record a call on these."""
        return _wants_gradients(*tensors, *self._weights)


def _wants_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
