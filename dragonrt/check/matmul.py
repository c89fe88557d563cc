"""The checks of `MatmulPlan`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dragonrt.check.case import Check, Move, Pairs
from dragonrt.ops.catalog import target_for
from dragonrt.ops.matmul import catalog as matmul_catalog
from dragonrt.ops.matmul.plan import MatmulPlan
from dragonrt.reference.accuracy import error_limit
from dragonrt.reference.matmul import matmul
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32


def checks(arch: Arch) -> Iterator[Check]:
    for m, n, k in ((1, 300, 1032), (16, 70, 77), (200, 520, 456), (70, 130, 77)):
        kernel = matmul_catalog.script(target_for(arch), m, n, k).kernel_names
        case = f"MatmulPlan, bfloat16, {m} x {n} x {k}"
        yield Check(kernel, case, error_limit(FLOAT32), partial(_product, m, n, k))


def _product(m: int, n: int, k: int, to_device: Move) -> Pairs:
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, k)).astype(BFLOAT16) for rows in (m, n))
    old = random.standard_normal((m, n), np.float32)
    c = to_device(old)
    MatmulPlan(m, n, k, BFLOAT16, FLOAT32).execute(to_device(a), to_device(b), c, 0.5, 2.0)
    return [(c, matmul(a, b, old, 0.5, 2.0))]
