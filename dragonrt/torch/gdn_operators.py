"""The differentiable operators of the delta rule and of its layer."""

from dragonrt.ops.gdn.backward.gradients import DELTA_RULE_BACKWARD
from dragonrt.ops.gdn.delta_rule import DELTA_RULE
from dragonrt.ops.gdn.layer.backward import LAYER_BACKWARD
from dragonrt.ops.gdn.layer.training import TRAINING_FORWARD
from dragonrt.torch.operators import recurrence

RULE = recurrence("gated_delta_rule", DELTA_RULE, DELTA_RULE_BACKWARD, "grad_output", "grad_state")
LAYER = recurrence(
    "delta_layer", TRAINING_FORWARD, LAYER_BACKWARD, "grad_output", "grad_history", "grad_state"
)
