"""Random inputs for the Dragon Hatchling layer, and their float64 results."""

from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.bdh.backward import BDH_BACKWARD
from dragonrt.ops.bdh.forward import BDH_FORWARD
from dragonrt.ops.bdh.layer import BDHLayer, BDHResult
from dragonrt.ops.bdh.problem import Options
from dragonrt.reference import bdh as reference
from dragonrt.reference.accuracy import error_limit, gradient_error_limit
from dragonrt.reference.arrays import Array, namespace
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32

# Rounding flips some ReLUs, and each flip changes a gradient by a whole term. These limits allow
# for that where plain PyTorch cannot be run beside the layer, as the tests run it.
_FLIPPED_RELUS = {BFLOAT16: 0.1, FLOAT16: 2e-2, FLOAT32: 1e-3}


def output_limit(dtype: Any) -> float:
    return 2 * error_limit(dtype)


def gradient_limit(dtype: Any) -> float:
    return max(2 * gradient_error_limit("highest", dtype, "input"), _FLIPPED_RELUS[np.dtype(dtype)])


class Sizes(NamedTuple):
    """Those of Pathway's public model by default."""

    width: int = 256
    heads: int = 4
    neurons: int = 8192  # of each head

    @property
    def weights(self) -> int:
        """The elements of each of the three, and of one batch row's state."""
        return self.width * self.heads * self.neurons


class BDHInputs(NamedTuple):
    x: Array
    encoder: Array
    encoder_v: Array
    decoder: Array
    grad_output: Array
    rho: Array = None
    grad_rho: Array = None

    @classmethod
    def random(
        cls,
        xp: Any,
        sizes: Sizes,
        batch: int,
        tokens: int,
        dtype: Any,
        states: bool = False,
        seed: int = 0,
    ) -> "BDHInputs":
        """The weights have the size with which Pathway's model starts, at its width."""
        random, (width, heads, neurons) = xp.random.default_rng(seed), sizes

        def normal(deviation: float, *shape: int, dtype: Any = dtype) -> Array:
            return (deviation * random.standard_normal(shape, dtype=FLOAT32)).astype(dtype)

        x, grad = (normal(1, batch, tokens, width) for _ in range(2))
        encoders = (normal(0.32 / width**0.5, heads, width, neurons) for _ in range(2))
        inputs = cls._make((x, *encoders, normal(0.02, heads * neurons, width), grad, None, None))
        if not states:
            return inputs
        rho, grad_rho = (normal(s, batch, heads, neurons, width, dtype=FLOAT32) for s in (1, 0.01))
        return inputs._replace(rho=rho, grad_rho=grad_rho)

    @property
    def layer(self) -> BDHLayer:
        return BDHLayer(self.encoder, self.encoder_v, self.decoder)

    def forward(self, **options: Any) -> BDHResult:
        return self.layer.forward(self.x, rho=self.rho, **options)

    def backward(self, **options: Any) -> reference.Gradients:
        states = {"rho": self.rho, "grad_rho": self.grad_rho}
        return self.layer.backward(self.x, self.grad_output, **states, **options)

    def backward_from_saved(
        self, position: int | None = None, dropout: float = 0.0, seed: int | None = None
    ) -> reference.Gradients:
        """As autograd runs it, after a forward pass that saves."""
        inputs, options = (*self[:4], self.rho, position, seed), Options(dropout=dropout, save=True)
        saved = BDH_FORWARD.run(inputs, options)[2:]
        arguments = *inputs, self.grad_output, self.grad_rho, *saved
        return reference.Gradients(*BDH_BACKWARD.run(arguments, options))

    def expected(self, position: Any = 0, **options: Any) -> BDHResult:
        layer, x, positions = self._exact(position)
        return BDHResult(*layer.forward(x.x, x.rho, positions, **options)[:2])

    def expected_gradients(self, position: Any = 0, **options: Any) -> reference.Gradients:
        layer, x, positions = self._exact(position)
        found = layer.backward(x.x, x.rho, positions, x.grad_output, x.grad_rho, **options)
        return found._replace(rho=None) if self.rho is None else found

    def _exact(self, position: Any) -> tuple[reference.Layer, "BDHInputs", Array]:
        xp, (heads, width, neurons) = namespace(self.x), self.encoder.shape
        zeros = xp.broadcast_to(xp.zeros(()), (len(self.x), heads, neurons, width))
        x = BDHInputs(*(zeros if y is None else y.astype(np.float64) for y in self))
        positions = xp.broadcast_to(xp.asarray(position), (len(self.x),))
        return reference.Layer(x.encoder, x.encoder_v, x.decoder), x, positions
