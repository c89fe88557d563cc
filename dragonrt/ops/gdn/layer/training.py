"""The layer's forward pass where a backward pass will follow."""

from dragonrt.ops.gdn.layer.backward import LAYER_BACKWARD
from dragonrt.ops.gdn.layer.forward import Arguments, Forward
from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.runtime.script import Script


class _Training(Forward):
    """It compiles the kernels of both passes side by side, which halves the first step's wait."""

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        super().launches(script, x, options)
        if options.save:
            later = LAYER_BACKWARD.script(script.target, options, **x._asdict(), grad_output=x.out)
            script.precompile(*later.configs)


TRAINING_FORWARD = _Training()
