"""Random inputs with a decay for each channel, from the weakest to the strongest."""

from typing import Any

from dragonrt.inputs.gdn import DeltaRuleInputs, Generator
from dragonrt.inputs.gdn_backward import BackwardInputs
from dragonrt.reference.arrays import Array, namespace

HEADS = 32
GATES = "moderate", "weak", "strong", "mixed"


def gates(generator: Generator, moderate: Array, kind: str) -> Array:
    """From a g of -0.32 to -0.02. "weak" is a thousandth of that, and "strong" -4.4 to -0.6.

    "mixed" has channels from 0 to -100 side by side, and -1e4 in one entry of a thousand.
    """
    if kind == "strong":
        return generator.uniform(-4.4, -0.6, *moderate.shape)
    if kind == "mixed":
        rates = 10 ** generator.uniform(-5, 2.5, *moderate.shape[2:])
        rates[..., ::16], rates[..., 1::16] = 0, 100 / 0.32
        is_reset = generator.uniform(0, 1, *moderate.shape) < 1e-3
        return namespace(moderate).where(is_reset, -1e4, moderate * rates).astype(moderate.dtype)
    return moderate if kind == "moderate" else moderate / 1000


def random(
    xp: Any, tokens: int, dtype: Any, kind: str = "moderate", heads: int = HEADS, seed: int = 0
) -> BackwardInputs:
    """One sequence, with heads of 128."""
    generator = Generator(xp, seed, heads, heads, by_channel=True)
    x = BackwardInputs.random(generator, 1, tokens, dtype)
    return x._replace(g=gates(generator, x.g, kind))


def of_forward(x: BackwardInputs) -> DeltaRuleInputs:
    return DeltaRuleInputs(*x[:5], x.initial_state)
