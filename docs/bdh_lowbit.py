"""A Dragon Hatchling on low-bit projections reads a prompt, then decodes in a graph.

Run it on a GPU with `python docs/bdh_lowbit.py`. Its weights are random, and the model itself takes
NumPy arrays too. Each layer is

    X = relu(x Ex)       a = recurrent_attention(rope(X), x)       Y = X * relu(LN(a) Ey)
    x = LN(x + LN(sum over heads of Y U))
"""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import dragonrt
from dragonrt import lowbit

Array = Any  # of CuPy or of NumPy
VOCABULARY = 256  # tokens are bytes


class Sizes(NamedTuple):
    width: int = 256
    heads: int = 4
    neurons: int = 8192  # of each head
    layers: int = 6  # which share one set of weights


@dataclass
class State:
    """All that the model keeps of the tokens so far. It changes in place, as a graph needs."""

    rho: Array  # [layer, batch, head, neuron, width]
    position: Array


class Model:
    def __init__(self, xp: Any, sizes: Sizes, seed: int = 0) -> None:
        self.xp, self.sizes = xp, sizes
        width, heads, neurons, _ = sizes
        random = xp.random.default_rng(seed)

        def weight(*shape: int) -> lowbit.Quantized:
            return lowbit.quantize(0.02 * random.standard_normal(shape, xp.float32), "ternary")

        self.embedding = random.standard_normal((VOCABULARY, width), xp.float32)
        self.ex = lowbit.prepare_lowrank_weight(weight(heads, width, neurons))
        self.ey = lowbit.prepare_lowrank_weight(weight(heads, width, neurons))
        self.u = lowbit.prepare_decoder_weight(weight(heads * neurons, width), heads)
        self.readout = lowbit.prepare_decoder_weight(weight(width, VOCABULARY), 1)
        self.frequencies = 65536.0 ** (-xp.arange(0, neurons, 2) / neurons)

    def new_state(self, batch: int) -> State:
        width, heads, neurons, layers = self.sizes
        rho = self.xp.zeros((layers, batch, heads, neurons, width), "float32")
        return State(rho, self.xp.zeros((), "int64"))

    def read(self, tokens: Array, state: State) -> Array:
        """The logits [B,T,256] after each of the tokens [B,T]; moves the state past them."""
        positions = state.position + self.xp.arange(tokens.shape[1])
        turns = self.xp.exp(1j * positions[:, None] * self.frequencies).astype("complex64")
        x = layer_norm(self.embedding[tokens][:, None])
        for rho in state.rho:
            x = self.layer(x, turns, rho)
        state.position += tokens.shape[1]
        return lowbit.decoder_tail(codes(x), self.readout)[:, 0]

    def layer(self, x: Array, turns: Array, rho: Array) -> Array:
        fired = lowbit.lowrank_projection(codes(x), self.ex, relu_threshold=0)
        # Neighbouring neurons are one complex number, so that rope is a product.
        query = (fired.view("complex64") * turns).view("float32")
        recalled = layer_norm(dragonrt.recurrent_attention(query, x, rho=rho, rho_out=rho).context)
        gate = lowbit.lowrank_projection(codes(recalled), self.ey, relu_threshold=0)
        update = lowbit.decoder_tail(codes(fired * gate), self.u)
        return layer_norm(x + layer_norm(update))


def codes(x: Array) -> lowbit.Quantized:
    """With one scale for all, a token's codes would depend on the tokens that are read with it."""
    return lowbit.quantize(x, per_token=True)


def layer_norm(x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred / ((centred * centred).mean(-1, keepdims=True) + 1e-5) ** 0.5


class Decoder:
    """Greedy decoding on CuPy arrays, in which a token is one launch of a graph."""

    def __init__(self, model: Model, prompt: Array) -> None:
        self.state = model.new_state(len(prompt))
        self.logits = model.read(prompt, self.state)[:, -1:].copy()
        with dragonrt.capture() as self.graph:
            self.token = self.logits.argmax(-1)
            self.logits[...] = model.read(self.token, self.state)

    def step(self) -> Array:
        """The next token [B,1]; `logits` are then those of the one after it."""
        self.graph.launch()
        return self.token.copy()


def main(count: int = 100) -> None:
    import cupy as cp

    prompt = cp.array([list(b"The dragon hatched at dawn, and the first thing that it saw was")])
    decoder = Decoder(Model(cp, Sizes()), prompt)
    cp.cuda.Device().synchronize()
    start = time.perf_counter()
    tokens = cp.concatenate([decoder.step() for _ in range(count)], axis=1)[0].tolist()
    print(f"{1e3 * (time.perf_counter() - start) / count:.2f} ms a token: {bytes(tokens)!r}")


if __name__ == "__main__":
    main()
