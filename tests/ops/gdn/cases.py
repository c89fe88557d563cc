"""The variants, inputs and comparisons that the GDN tests share."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import dragonrt
from dragonrt.inputs.gdn import Generator
from dragonrt.ops.gdn import choose
from dragonrt.reference import gdn as reference
from dragonrt.reference.accuracy import error_limit, errors
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import comparisons


class Variant(NamedTuple):
    algorithm: str
    dtype: Any
    precision: str = "highest"
    arch: str | None = None  # an older one to render for
    by_channel: bool = False

    def __str__(self):
        fast = self.precision == "fast" and "fast"
        parts = self.algorithm, str(self.dtype), fast, self.arch, self.by_channel and "kda"
        return "-".join(filter(None, parts))

    def inputs(self, tokens, **geometry):
        return inputs(self.dtype, tokens, by_channel=self.by_channel, **geometry)

    @property
    def limit(self):
        return error_limit(self.dtype, self.precision)

    def options(self, backend):
        precision = "fast" if self.by_channel else self.precision  # those kernels take any type
        if backend.arch and (
            reason := choose.obstacle(self.algorithm, backend.arch, self.dtype, precision)
        ):
            pytest.skip(f"{self.algorithm}: {reason}")
        return {"algorithm": self.algorithm, "precision": self.precision}

    def run(self, backend, x, **options):
        options = {"initial_state": x.state, **self.options(backend), **options}
        return backend.call(dragonrt.gated_delta_rule, *x[:5], **options)

    def check(self, backend, x, limit=None, **options):
        result = self.run(backend, x, **options)
        assert_close(result, expected(x, **options), limit or self.limit)
        return result


FMA_ALGORITHMS = choose.ALGORITHMS[:4]
MMA = Variant("chunk_mma", BFLOAT16)
MMA_SYNC = Variant("chunk_mma", BFLOAT16, arch="80")
HIGHEST = Variant("chunk_mma", FLOAT32)
FAST = Variant("chunk_mma", FLOAT32, "fast")
KDA, KDA_HIGHEST = (x._replace(by_channel=True) for x in (MMA, HIGHEST))
MAIN = [*(Variant(name, FLOAT32) for name in FMA_ALGORITHMS), MMA, MMA_SYNC, HIGHEST, KDA]
MORE = [
    Variant("chunk_mma", FLOAT16),
    FAST,
    Variant("token_fast", BFLOAT16),
    Variant("chunk_fma", FLOAT16),
    Variant("chunk_mma", FLOAT32, "fast", arch="80"),
    KDA._replace(arch="80"),
    KDA_HIGHEST,
    Variant("token_fast", FLOAT32, by_channel=True),
]


def variants(main=MAIN, more=MORE):
    marked = [comparisons.more(x) for x in more]
    return pytest.mark.parametrize("variant", [*main, *marked], ids=str)


def inputs(
    dtype,
    tokens,
    *,
    batch=1,
    sequences=None,
    heads=(1, 2),
    sizes=(128, 128),
    seed=0,
    by_channel=False,
):
    generator = Generator(np, seed, *heads, *sizes, by_channel=by_channel)
    x = generator.delta_rule(batch, tokens, dtype)
    return (
        x
        if sequences is None
        else x._replace(state=generator.delta_rule(sequences, 0, dtype).state)
    )


def expected(x, **options):
    """The float64 token loop."""
    options = {"initial_state": x.state, "form": reference.token_loop, **options}
    options.pop("split_sequence", None)
    return reference.gated_delta_rule(*x[:5], **options)


def assert_close(results, references, limit):
    for result, exact in zip(results, references, strict=True):
        assert errors(result, exact).relative_l2 <= limit


def unit_rows(x, dtype):
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(dtype)


# For 140 tokens: padded for a graph, not from 0, falling, and outside the tokens.
UNTIDY_OFFSETS = [[0, 64, 130, 0, 0], [64, 130], [0, 130, 20, 135], [-9, 30, 2**40, -(2**40)]]


def tidied(offsets, tokens):
    return np.maximum.accumulate(np.clip(offsets, 0, tokens))
