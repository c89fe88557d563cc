"""RWKV-8 against float64."""

import numpy as np
import pytest

from dragonrt.inputs.dragon import RWKV8, Shape
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16
from tests import views
from tests.comparisons import assert_same_bits, more
from tests.ops.dragon.cases import both_ways, check, run, without

MAIN = Shape(2, 2, 150, 70, 40)


@pytest.mark.older_architectures
@both_ways
@pytest.mark.parametrize(
    "shape",
    [
        MAIN,
        MAIN._replace(tokens=1),
        more(Shape(1, 2, 1, 1100, 263, BFLOAT16)),
        MAIN._replace(batch=1, tokens=16, latent=300, value_heads=2),
        more(Shape(1, 2, 289, 64, 128, BFLOAT16)),
        more(Shape(1, 2, 65, 33, 7, FLOAT16)),
        more(Shape(1, 1, 20, 40, 263)),
        Shape(2, 1, 20, 600, 40),
        Shape(1, 2, 150, 72, 40),
        more(Shape(1, 1, 100, 200, 136, BFLOAT16)),
    ],
    ids=str,
)
def test_against_float64(anywhere, shape, backward):
    check(anywhere, RWKV8, RWKV8.random(np, shape), backward)


@both_ways
@pytest.mark.parametrize(
    "missing",
    [
        ("grad_rho", "grad_rho_norm"),
        ("rho", "rho_norm", "grad_rho"),
        ("rho", "rho_norm", "grad_rho", "grad_rho_norm"),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 33])
def test_arguments_left_out(anywhere, backward, missing, tokens):
    options = {} if backward or "rho" in missing else {"return_state": False}
    x = RWKV8.random(np, MAIN._replace(tokens=tokens))
    check(anywhere, RWKV8, without(x, *missing), backward, **options)


@both_ways
@pytest.mark.parametrize(("missing", "given"), [("rho", "rho_norm"), ("rho_norm", "rho")])
def test_half_a_state_is_refused(anywhere, backward, missing, given):
    x = without(RWKV8.random(np, MAIN._replace(tokens=5)), missing)
    with pytest.raises(ValueError, match=f"{missing}: expected an array beside {given}, got None"):
        run(anywhere, RWKV8, x, backward)


@both_ways
def test_a_decay_with_a_batch_axis(anywhere, backward):
    x = RWKV8.random(np, MAIN._replace(tokens=5))
    plain, batched = (
        run(anywhere, RWKV8, x | {"decay": d}, backward) for d in (x["decay"], x["decay"][None])
    )
    assert_same_bits(
        batched.values(), (y[None] if name == "decay" else y for name, y in plain.items())
    )


@both_ways
def test_extreme_decays(anywhere, backward):
    x = RWKV8.random(np, MAIN._replace(tokens=40))
    x["decay"][:, ::3], x["decay"][:, 1::3], x["decay"][0, 2::3] = 0, 1e-12, 1
    check(anywhere, RWKV8, x, backward)


def test_sparse_queries_and_a_token_of_zeros(anywhere):
    x = RWKV8.random(np, MAIN._replace(tokens=40), states=False)
    x["query"] = np.maximum(x["query"] - 0.9, 0)
    x["query"][:, :, 7] = 0
    assert not check(anywhere, RWKV8, x)["context"][:, :, 7].any()
    check(anywhere, RWKV8, x, backward=True)


def test_gradients_keep_their_accuracy_when_the_values_lie_far_from_zero(anywhere):
    x = RWKV8.random(np, Shape(1, 1, 256, 64, 40), states=False)
    check(anywhere, RWKV8, x | {"value": x["value"] + 10}, backward=True)


@pytest.mark.more
@both_ways
def test_reversed_columns_in_several_passes(backend, backward):
    x = RWKV8.random(np, Shape(1, 1, 20, 40, 263))
    check(backend, RWKV8, x, backward, views.reversed_last_axis)
