"""docs/bdh_lowbit.py: decoding from the state agrees with reading the whole prefix again."""

import numpy as np
import pytest

from docs import bdh_lowbit as bdh
from dragonrt.reference.accuracy import errors

SMALL = bdh.Sizes(width=32, heads=2, neurons=64, layers=2)
# The two ways round differently, and now and then that moves a code by one step of 127.
LIMIT = 2e-2


def model_and_prompt(xp, sizes, batch=2, tokens=40):
    prompt = xp.asarray(np.random.default_rng(0).integers(0, bdh.VOCABULARY, (batch, tokens)))
    return bdh.Model(xp, sizes), prompt


def from_the_start(model, tokens):
    return model.read(tokens, model.new_state(len(tokens)))


def decoding_error(spoil=lambda state: None):
    model, tokens = model_and_prompt(np, SMALL)
    state = model.new_state(2)
    model.read(tokens[:, :25], state)
    spoil(state)
    logits = np.concatenate([model.read(tokens[:, [t]], state) for t in range(25, 40)], axis=1)
    return errors(logits, from_the_start(model, tokens)[:, 25:]).relative_l2


def test_decoding_on_numpy():
    assert decoding_error() < LIMIT


@pytest.mark.parametrize("lost", ["rho", "position"])
def test_the_comparison_notices_a_lost_state(lost):
    assert decoding_error(lambda state: getattr(state, lost).fill(0)) > LIMIT


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [SMALL, bdh.Sizes(layers=1)], ids=["small", "full width"])
def test_decoding_in_a_graph(cupy, sizes):
    model, prompt = model_and_prompt(cupy, sizes)
    decoder = bdh.Decoder(model, prompt)
    steps = [(decoder.step(), decoder.logits.copy()) for _ in range(12)]
    tokens, logits = (cupy.concatenate(each, axis=1) for each in zip(*steps, strict=True))
    expected = from_the_start(model, cupy.concatenate([prompt, tokens], axis=1))[:, 40:]
    assert errors(logits, expected).relative_l2 < LIMIT
    assert (tokens[:, 1:] == logits[:, :-1].argmax(-1)).all()


@pytest.mark.gpu
def test_it_runs(capsys):
    bdh.main(count=3)
    assert "ms a token" in capsys.readouterr().out
