"""`DeltaLayer.step` on the arrays of a transformers model, in the shapes that they have there.

conv_weight is [C,1,W], z and the output are [B,T,Hv*V], and the history [B,C,W] has one input more
than any tap reaches. Views of them cost nothing here, and PyTorch's would cost a token a tenth.
"""

from collections.abc import Sequence
from typing import Any

from dragonrt.ops.gdn.layer.problem import Options, checked_options
from dragonrt.ops.gdn.layer.step import Arguments, Step
from dragonrt.runtime import checks
from dragonrt.runtime.layout import Array, Layout
from dragonrt.runtime.script import Script


class _CachedStep(Step):
    def check(self, x: Arguments, options: Options) -> None:
        checked_options(*options[:8])
        super().check(_viewed(x), options)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        super().launches(script, _viewed(x), options)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        views = {"conv_weight": x.conv_weight[:, 0], "history": x.history[..., 1:]}
        return super().on_host(
            x._replace(z=x.z.reshape(*x.b.shape, len(x.gamma)), **views), options
        )


def _viewed(x: Arguments) -> Arguments:
    assert x.history
    (channels, _, taps), (size,) = checks.rank(x.conv_weight, "C,1,W"), checks.rank(x.gamma, "V")
    shape = *checks.rank(x.b, "B,T,Hv"), size
    checks.shape(x.z, "B,T,Hv*V", (*shape[:2], shape[2] * size))
    checks.shape(x.history, "B,C,W", (shape[0], channels, taps))

    def by_head(y: Layout) -> Layout:
        return y.view(shape, (*y.strides[:2], size * y.strides[2], y.strides[2]))

    return x._replace(
        z=by_head(x.z),
        conv_weight=x.conv_weight.view((channels, taps), x.conv_weight.strides[::2]),
        history=x.history.sliced(2, 1, taps - 1),
        out=x.out and by_head(x.out),
    )


CACHED_STEP = _CachedStep()
