"""Pools of states and histories, and the layer on them. See kernels/gdn/pool/log.cuh."""

from typing import Any, NamedTuple

import numpy as np

from dragonrt.reference import gdn, gdn_parts
from dragonrt.reference.arrays import Array
from dragonrt.reference.gdn_layer import Layer

LOG_TOKENS, MOST_STEP_TOKENS = 16, 8
KEY_RING = LOG_TOKENS + MOST_STEP_TOKENS
DECAYS = "head", "channel"  # what has a decay of its own
_PADDING = 32  # of the head sizes
_POSITION = "history_end", "first_key", "length", "rewindable"
_HEAD = np.dtype(
    [
        *((name, "i4") for name in _POSITION),
        ("g", "f4", LOG_TOKENS),
        ("factor", "f4"),
        ("unused", "V12"),
    ]
)


class CallerPool(NamedTuple):
    history: Array
    state: Array  # [P,Hv,K,V]

    def __contains__(self, slot: Any) -> bool:
        return bool(0 <= slot < len(self.state))

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one slot's history and state."""
        return self.history.shape[1:], self.state.shape[1:]

    def read(self, slot: int) -> tuple[Array, Array]:
        return self.history[slot], self.state[slot]

    def write(self, slot: int, history: Array, state: Array) -> None:
        with np.errstate(over="ignore"):
            self.history[slot], self.state[slot] = history, state


class LogFormat(NamedTuple):
    """All that decides how a slot of a pool with a log is laid out."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    head_map: str
    dtype: str
    decay: str = "head"

    @property
    def by_channel(self) -> bool:
        return self.decay == "channel"

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def padded_sizes(self) -> tuple[int, int]:
        return (
            self.key_size + -self.key_size % _PADDING,
            self.value_size + -self.value_size % _PADDING,
        )

    @property
    def history_ring(self) -> int:
        return self.taps - 1 + MOST_STEP_TOKENS

    @property
    def record(self) -> np.dtype[Any]:
        """A slot. Each part, and the whole, starts at a multiple of 128 bytes. Zeros are empty."""
        (rows, columns), channels = self.padded_sizes, self.channels + -self.channels % _PADDING
        return np.dtype(
            [
                ("states", self.dtype, (self.heads, rows, columns)),
                ("keys", "f4", (self.key_heads, KEY_RING, rows)),
                ("deltas", "f4", (self.heads, LOG_TOKENS, columns)),
                ("history", "f4", (self.history_ring, channels)),
                ("heads", _HEAD, (self.heads + -self.heads % 4,)),
                # With a decay by channel, the log's g and then the factor.
                ("rows", "f4", (self.heads * self.by_channel, LOG_TOKENS + 1, rows)),
            ]
        )


class LoggedPool:
    def __init__(self, memory: Array, format: LogFormat) -> None:
        self._records, self._format = memory.view(format.record)[:, 0], format
        self.shapes = (format.channels, format.taps - 1), format[1:4]
        self._key_heads = gdn.key_head_of(
            np.arange(format.heads), format.key_heads, format.head_map
        )

    def __contains__(self, slot: Any) -> bool:
        return bool(0 <= slot < len(self._records))

    def read(self, slot: int) -> tuple[Array, Array]:
        """In float64."""
        states, keys, deltas, history, heads = self._parts(slot)
        end, first, length, _ = (heads[name][0] for name in _POSITION)
        gates, factor = self._gates(slot)
        state = states.astype(np.float64) * factor[:, :, None]
        for j in range(length):
            state *= np.exp(gates[:, j, :, None].astype(np.float64))
            key = keys[self._key_heads, (first + j) % KEY_RING].astype(np.float64)
            state += key[:, :, None] * deltas[:, j, None]
        return history[np.arange(end + 1 - self._format.taps, end) % len(history)].T, state

    def write(self, slot: int, history: Array, state: Array) -> None:
        *_, ring, heads = self._parts(slot)
        ring[: history.shape[1]] = history.T
        self._store(slot, state.astype(np.float64), np.ones((len(heads), 1)))
        heads["history_end"], heads["rewindable"] = history.shape[1], 0

    def append(self, slot: int, x: Array, k: Array, delta: Array, g: Array) -> None:
        """The tokens of one step: x [T,C], k [T,Hk,K], delta [T,Hv,V] and g [T,Hv,1 or K]."""
        _, keys, deltas, history, heads = self._parts(slot)
        gates, factor = self._gates(slot)
        if (length := heads["length"][0]) + len(x) > LOG_TOKENS:
            decay = factor * np.exp(gates[:, :length].sum(1, dtype=np.float64))
            self._store(slot, self.read(slot)[1], np.where(decay > 0, 2 * np.frexp(decay)[0], 1))
        end, first, length, _ = (heads[name][0] for name in _POSITION)
        places = np.arange(len(x))
        history[(end + places) % len(history)] = x
        keys[:, (first + length + places) % KEY_RING] = k.swapaxes(0, 1)
        deltas[:, length + places], gates[:, length + places] = (
            delta.swapaxes(0, 1),
            g.swapaxes(0, 1),
        )
        heads["history_end"] = (end + len(x)) % len(history)
        heads["length"], heads["rewindable"] = length + len(x), len(x)

    def rewind(self, slot: int, tokens: int) -> None:
        *_, history, heads = self._parts(slot)
        count = min(max(tokens, 0), int(heads["rewindable"][0]))
        heads["history_end"] = (heads["history_end"] - count) % len(history)
        heads["length"] -= count
        heads["rewindable"] -= count

    def _store(self, slot: int, state: Array, factor: Array) -> None:
        """Empties the log. The factor of a float16 state also gets a power of two."""
        states, *_, heads = self._parts(slot)
        if states.dtype == np.float32:
            factor = np.ones_like(factor)
        elif states.dtype == np.float16:
            largest = np.fmax.reduce(abs(state), (1, 2), initial=2.0**-100)
            factor = np.ldexp(factor, np.frexp(largest)[1][:, None] - 15)
        with np.errstate(over="ignore", invalid="ignore"):
            states[...], self._gates(slot)[1][...] = state / factor[:, :, None], factor
        heads["first_key"] = heads["length"] = 0

    def _gates(self, slot: int) -> tuple[Array, Array]:
        """Views of the log's g [Hv,16,G] and of the factor [Hv,G]. G is 1 or K."""
        if self._format.by_channel:
            rows = self._records[slot]["rows"][..., : self._format.key_size]
            return rows[:, :-1], rows[:, -1]
        heads = self._parts(slot)[4]
        return heads["g"][..., None], heads["factor"][:, None]

    def _parts(self, slot: int) -> tuple[Array, Array, Array, Array, Array]:
        """Views, without their padding."""
        record, (_, heads, rows, columns, *_) = self._records[slot], self._format
        return (
            record["states"][:, :rows, :columns],
            record["keys"][..., :rows],
            record["deltas"][..., :columns],
            record["history"][:, : self._format.channels],
            record["heads"][:heads],
        )


def prefill(
    layer: Layer,
    inputs: tuple[Array, Array, Array, Array],
    pool: CallerPool | LoggedPool,
    slots: Array = None,
    cu_seqlens: Any = None,
    write_slots: Array = None,
    fresh: Array = None,
) -> Array:
    """`write_slots` [B,T] keeps the history and the state after each token."""
    output = np.zeros(inputs[3].shape, layer.dtype)
    for n, (row, tokens) in enumerate(gdn_parts.sequences(inputs[0], cu_seqlens)):
        if (slot := n if slots is None else slots[n]) not in pool:
            continue
        history = state = None
        if fresh is None or not fresh[n]:
            history, state = (y[None] for y in pool.read(slot))
        pieces = [(tokens, slot if write_slots is None else write_slots[n])]
        if write_slots is not None and write_slots.ndim == 2:
            pieces = [(slice(t, t + 1), target) for t, target in enumerate(write_slots[n])]
        for piece, target in pieces:
            x, a, b, z = (y[row, piece][None] for y in inputs)
            found = layer.forward(x, a, b, z, history=history, initial_state=state)
            output[row, piece], history, state = found.output[0], found.history, found.state
            if target in pool:
                pool.write(target, history[0], state[0])
    return output


def logged_step(
    layer: Layer, inputs: tuple[Array, Array, Array, Array], pool: LoggedPool, slots: Array = None
) -> Array:
    output = np.zeros(inputs[3].shape, layer.dtype)
    for n in range(len(output) if output.shape[1] else 0):
        if (slot := n if slots is None else slots[n]) not in pool:
            continue
        history, state = (y[None] for y in pool.read(slot))
        keys, deltas, gates = [], [], []
        for t in range(output.shape[1]):
            x, a, b, z = (y[n : n + 1, t : t + 1] for y in inputs)
            found = layer.forward(x, a, b, z, history=history, initial_state=state)
            _, k, v = (y[0, 0] for y in layer.split(found.h))
            own_keys = k[gdn.key_head_of(np.arange(len(v)), len(k), layer.head_map)]
            g = gdn.with_channels(found.g)[0, 0]
            recalled = ((np.exp(g) * own_keys)[:, None] @ state[0])[:, 0]
            keys.append(k)
            deltas.append(found.beta[0, 0, :, None] * (v - recalled))
            gates.append(g)
            output[n, t], history, state = found.output[0, 0], found.history, found.state
        pool.append(slot, inputs[0][n], *map(np.stack, (keys, deltas, gates)))
    return output
