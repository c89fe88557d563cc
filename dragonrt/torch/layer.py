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
# Takes x, a, b, z, the weights, a history and a state that it updates, and then the options.
step = Operator("delta_layer_step", LAYER_STEP)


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
        save = torch.is_grad_enabled() and any(y is not None and y.requires_grad for y in tensors)
        options = *self._options, bool(return_state), save
        return LayerResult(*_forward.call(*tensors, offsets_tensor(cu_seqlens), *options)[:3])
