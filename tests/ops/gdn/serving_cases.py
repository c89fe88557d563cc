"""A layer on a pool, beside each slot's history and state in float64."""

from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

import dragonrt
from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, output_limit
from dragonrt.reference import gdn_layer
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.comparisons import assert_same_bits, more
from tests.ops.gdn.cases import assert_close


class Kind(NamedTuple):
    layout: str  # "log" for a pool from new_pool
    dtype: Any = FLOAT32
    element: Any = BFLOAT16
    geometry: Geometry = Geometry(1, 2)

    def __str__(self):
        return (
            f"{self.layout}-{self.dtype}-{self.element}-{self.geometry.key_size}"
            + "-kda" * self.geometry.by_channel
        )


ODD = Geometry(2, 4, 45, 70, 3)
KDA, ODD_KDA = (x._replace(by_channel=True) for x in (Geometry(1, 2), ODD))
LOG, PAGES = Kind("log"), Kind("vk", BFLOAT16)
LOGS = [
    LOG,
    more(Kind("log", BFLOAT16)),
    more(Kind("log", FLOAT16, FLOAT16)),
    more(Kind("log", FLOAT32, FLOAT32, ODD)),
    Kind("log", BFLOAT16, geometry=KDA),
    more(Kind("log", FLOAT16, FLOAT32, ODD_KDA)),
]
CALLERS = [
    PAGES,
    more(Kind("kv")),
    more(Kind("kv", FLOAT16, FLOAT32, ODD)),
    more(Kind("kv", geometry=KDA)),
]


class Server:
    """Every call goes to the pool and to float64, and is checked."""

    def __init__(self, backend, kind, size=6, **options):
        self.backend, self.kind, self.size = backend, kind, size
        self.random = np.random.default_rng(0)
        self.weights = x = LayerInputs.random(np, kind.geometry, size, 0, kind.element)
        self.options = options | {"key_heads": x.key_heads}
        self.exact = gdn_layer.Layer(x.conv_weight, *x[6:9], conv_bias=x.conv_bias, **self.options)
        moved = x.moved(backend.array)
        self.layer = dragonrt.DeltaLayer(
            moved.conv_weight, *moved[6:9], conv_bias=moved.conv_bias, **self.options
        )
        self.pool = self.new_pool()
        # For each slot, what it held before each token of its last step, and then what it holds.
        zeros = np.zeros_like(x.history[0], float), np.zeros_like(x.initial_state[0], float)
        self.past = [[zeros] for _ in range(size)]
        # Each call rounds a 16-bit state again.
        self.limit = max(output_limit(kind.element), 2 * error_limit(kind.dtype))

    def new_pool(self):
        if self.kind.layout == "log":
            return self.layer.new_pool(self.size, dtype=self.kind.dtype)
        # As engines do, it keeps a slot's history and state in one page, with padding.
        _, heads, rows, columns, taps, _ = geometry = self.kind.geometry
        shape = (heads, columns, rows) if self.kind.layout == "vk" else (heads, rows, columns)
        split = 4 * geometry.channels * (taps - 1)
        end = split + self.kind.dtype.itemsize * heads * rows * columns
        self.pages = self.backend.array(np.zeros((self.size, end + 256 - end % 16), np.uint8))
        history = self.pages[:, :split].view(FLOAT32).reshape(self.size, taps - 1, -1)
        state = self.pages[:, split:end].view(self.kind.dtype).reshape(self.size, *shape)
        return dragonrt.StatePool(history.swapaxes(1, 2), state, state_layout=self.kind.layout)

    def tokens(self, batch, tokens):
        seed = int(self.random.integers(1 << 30))
        return LayerInputs.random(
            np, self.kind.geometry, batch, tokens, self.kind.element, 0, seed
        )[:4]

    def call(self, method, x, **indices):
        array = self.backend.array
        moved = {name: array(np.asarray(y)) for name, y in indices.items() if y is not None}
        return self.backend.numpy(getattr(self.layer, method)(*map(array, x), self.pool, **moved))

    def read(self, slots=None):
        found = self.pool.read(list(range(self.size)) if slots is None else slots)
        return [self.backend.numpy(y) for y in found]

    def memory(self):
        """Each slot's bytes."""
        return self.backend.numpy(self.pool._arrays[0] if self.kind.layout == "log" else self.pages)

    def write(self, slots, history, state):
        with self._keeping_others(slots):
            self.pool.write(slots, self.backend.array(history), self.backend.array(state))
        for slot, *contents in zip(slots, history.astype(float), state.astype(float), strict=True):
            self.past[slot] = [tuple(contents)]

    def prefill(self, slots, lengths, write_slots=None, fresh=None, x=None):
        offsets = np.cumsum([0, *lengths])
        x, targets = x or self.tokens(1, offsets[-1]), write_slots or slots
        with self._keeping_others(targets):
            given = {"slots": slots, "write_slots": write_slots, "fresh": fresh}
            output = self.call("prefill", x, cu_seqlens=offsets, **given)
        expected = np.zeros(output.shape)
        for n, slot in enumerate(slots):
            if self._has(slot):
                own = np.s_[:, offsets[n] : offsets[n + 1]]
                start = (None, None) if fresh and fresh[n] else self.past[slot][-1]
                expected[own], end = self._forward([y[own] for y in x], *start)
                if self._has(targets[n]):
                    self.past[targets[n]] = [end]
        return self._checked(output, expected)

    def step(self, slots, tokens=1, write_slots=None, x=None):
        x = x or self.tokens(len(slots), tokens)
        with self._keeping_others(np.ravel(slots if write_slots is None else write_slots)):
            output = self.call("step", x, slots=slots, write_slots=write_slots)
        expected = np.zeros(output.shape)
        for n, slot in enumerate(slots):
            if not self._has(slot):
                continue
            past = self.past[slot][-1:]
            for t in range(output.shape[1]):
                own = np.s_[n : n + 1, t : t + 1]
                expected[own], end = self._forward([y[own] for y in x], *past[-1])
                past.append(end)
            if write_slots is None:
                self.past[slot] = past
                continue
            targets = np.ravel(write_slots[n])
            for target, end in zip(targets, past[-len(targets) :], strict=True):
                if self._has(target):
                    self.past[target] = [end]
        return self._checked(output, expected)

    def rewind(self, slots, tokens):
        with self._keeping_others(slots):
            self.pool.rewind(*(self.backend.array(np.array(y)) for y in (slots, tokens)))
        for slot, count in zip(slots, tokens, strict=True):
            if self._has(slot):
                del self.past[slot][max(1, len(self.past[slot]) - max(count, 0)) :]

    def check_slots(self, slots=None):
        slots, before = list(range(self.size)) if slots is None else slots, self.memory()
        for slot, history, state in zip(slots, *self.read(slots), strict=True):
            np.testing.assert_array_equal(history, self.past[slot][-1][0])
            assert_close([state], [self.past[slot][-1][1]], self.limit)
        assert_same_bits([self.memory()], [before])

    def _has(self, slot):
        return 0 <= slot < self.size

    def _forward(self, x, history, state):
        history, state = (y if y is None else y[None] for y in (history, state))
        with np.errstate(invalid="ignore"):
            found = self.exact.forward(*x, history=history, initial_state=state)
        return found.output, (found.history[0], found.state[0])

    def _checked(self, output, expected):
        assert not output[expected == 0].any()
        finite = np.isfinite(expected)
        assert_close([output[finite]], [expected[finite]], self.limit)
        return output

    @contextmanager
    def _keeping_others(self, slots):
        others = [slot for slot in range(self.size) if slot not in slots]
        before = self.memory()[others]
        yield
        assert_same_bits([self.memory()[others]], [before])
