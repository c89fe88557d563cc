"""The variants, inputs and comparisons that the tests of the backward pass share."""

from typing import Any, NamedTuple

import numpy as np

import dragonrt
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_backward import BackwardInputs, gradient_limits
from dragonrt.reference import gdn_backward as reference
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.ops.gdn import cases


class Variant(NamedTuple):
    """Without `arch`, 16-bit and "fast" variants run the kernels for Hopper where there is one."""

    dtype: Any
    precision: str = "highest"
    arch: str | None = None  # an older one to render for
    algorithm: str = "auto"
    small: tuple[int, int] = (128, 128)  # the head sizes on the CPU
    by_channel: bool = False

    def __str__(self):
        parts = (
            self.dtype,
            self.precision,
            self.arch,
            self.algorithm,
            "kda" if self.by_channel else None,
        )
        return "-".join(str(x) for x in parts if str(x) not in ("highest", "None", "auto"))

    @property
    def options(self):
        return {"precision": self.precision, "algorithm": self.algorithm}

    def inputs(self, backend, tokens, *, batch=1, sequences=None, heads=(1, 1), sizes=None):
        sizes = sizes or backend.size(self.small, (128, 128))
        generator = Generator(np, 0, *heads, *sizes, by_channel=self.by_channel)
        return BackwardInputs.random(generator, batch, tokens, self.dtype, sequences)

    def run(self, backend, x, **options):
        operation = dragonrt.gated_delta_rule_backward
        return backend.call(operation, **x._asdict(), **self.options, **options)

    def check(self, backend, x, slack=1, **options):
        gradients = self.run(backend, x, **options)
        for gradient, given in zip(gradients, (*x[:5], x.initial_state), strict=True):
            assert gradient is None if given is None else gradient.dtype == given.dtype
        self.assert_close(gradients, expected(x, **options), slack)
        return gradients

    def assert_close(self, gradients, exact, slack=1):
        limits = gradient_limits(self.dtype, self.precision)
        found = {
            name: errors(a, b).relative_l2
            for name, a, b in zip(limits, gradients, exact, strict=True)
            if b is not None
        }
        assert all(found[name] <= slack * limits[name] for name in found), found


NATIVE = Variant(BFLOAT16)
MMA_SYNC = Variant(BFLOAT16, arch="80", small=(48, 32))
HIGHEST = Variant(FLOAT32, small=(48, 32))
OLD_CARD = Variant(FLOAT32, arch="61", small=(20, 16))
FAST = Variant(FLOAT32, "fast")
KDA, KDA_MMA_SYNC, KDA_HIGHEST, KDA_OLD_CARD = (
    x._replace(by_channel=True) for x in (NATIVE, MMA_SYNC, HIGHEST, OLD_CARD)
)
MAIN = [NATIVE, MMA_SYNC, HIGHEST, OLD_CARD, KDA]
MORE = [Variant(FLOAT16), FAST, MMA_SYNC._replace(dtype=FLOAT16)]
MORE += [KDA_MMA_SYNC, KDA_HIGHEST, KDA_OLD_CARD]


def variants(main=MAIN, more=MORE):
    return cases.variants(main, more)


def expected(x, **options):
    options.pop("split_sequence", None)
    """The float64 token loop or, where that takes seconds, the chunk form that equals it."""
    form = reference.token_loop if x.q.shape[1] < 300 else reference.chunk_form
    return x.expected(form=form, **options)


def tokens_of(x, tokens, sequences=slice(None)):
    """Of inputs or of gradients."""
    states = [name for name in x._fields if name.endswith("state")]
    return x._replace(
        **{
            name: a[sequences] if name in states else a[:, tokens]
            for name, a in x._asdict().items()
        }
    )
