"""The manual's error limits for keys that resemble each other."""

import numpy as np
import pytest

from dragonrt.inputs.gdn_backward import gradient_limits
from dragonrt.reference.accuracy import errors
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16
from tests.ops.gdn import backward_cases, cases
from tests.ops.gdn.cases import MMA, MMA_SYNC, Variant

BFLOAT16_LIMITS = {0.1: 6e-3, 0.5: 1.5e-2, 0.92: 5e-2, 0.99: 5e-2}  # by the keys' mean cosine
# The multiples of the usual limits: for most gradients, and for that of g.
GRADIENT_SLACK = {0.5: (2, 2), 0.99: (3, 15)}
STATE_GRADIENT_SLACK = 8


def with_similar_keys(x, cosine):
    """q = k = one direction + noise."""
    normal = np.random.default_rng(5).standard_normal
    k = (normal(x.k.shape[3]) + (1 / cosine - 1) ** 0.5 * normal(x.k.shape)).astype(x.k.dtype)
    return x._replace(q=k, k=k, g=np.full_like(x.g, -1e-3), beta=np.full_like(x.beta, 0.9))


@cases.variants(
    main=[MMA, Variant("token_fast", BFLOAT16)],
    more=[MMA_SYNC, MMA._replace(dtype=FLOAT16), MMA_SYNC._replace(dtype=FLOAT16)],
)
@pytest.mark.parametrize("cosine", BFLOAT16_LIMITS)
def test_forward(backend, variant, cosine):
    x = with_similar_keys(
        cases.inputs(variant.dtype, backend.size(256, 2048), heads=(1, 1)), cosine
    )
    rounds_to_bfloat16 = variant[:2] == ("chunk_mma", BFLOAT16)
    limit = BFLOAT16_LIMITS[cosine] if rounds_to_bfloat16 else variant.limit
    variant.check(backend, x, limit, normalize_qk=True)


@backward_cases.variants(
    main=[backward_cases.NATIVE],
    more=[
        backward_cases.Variant(BFLOAT16, arch="80"),
        backward_cases.Variant(FLOAT16),
        backward_cases.Variant(BFLOAT16, algorithm="token_fast"),
    ],
)
@pytest.mark.parametrize("cosine", GRADIENT_SLACK)
def test_backward(backend, variant, cosine):
    x = with_similar_keys(variant.inputs(backend, 256), cosine)
    most, gate = GRADIENT_SLACK[cosine]
    slack = {"g": gate, "initial_state": STATE_GRADIENT_SLACK}
    if variant.algorithm == "token_fast":
        most, slack = 1, {}
    gradients = variant.run(backend, x, normalize_qk=True)
    exact = backward_cases.expected(x, normalize_qk=True)
    for name, limit in gradient_limits(variant.dtype).items():
        error = errors(getattr(gradients, name), getattr(exact, name)).relative_l2
        assert error <= slack.get(name, most) * limit, name
