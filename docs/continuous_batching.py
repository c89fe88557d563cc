"""A small server's loop on one delta-rule layer: continuous batching, a prefix cache, speculation.

    python docs/continuous_batching.py

A table of random vectors stands in for the model's projections, and a coin for its verdict on the
drafts. On a GPU the loop replays two graphs. At the end of each request, its slot is checked
against one pass over all of its tokens.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import dragonrt

KEY_HEADS, HEADS, SIZE, VOCABULARY = 1, 2, 64, 100
ROWS, DRAFTS, PROMPT_TOKENS = 4, 4, 128  # what the graphs have room for
PREFIX_SLOT, PADDING = ROWS, -1  # row n has slot n, and the cached prefix the one after them


class Server:
    def __init__(self, xp: Any, random: np.random.Generator) -> None:
        def normal(*shape: int) -> Any:
            return xp.asarray(random.standard_normal(shape, np.float32))

        channels = (2 * KEY_HEADS + HEADS) * SIZE
        shapes = (channels,), (HEADS,), (HEADS,), (HEADS, SIZE)
        self.xp, self.tables = xp, [normal(VOCABULARY, *shape) for shape in shapes]
        weights = normal(channels, 4), normal(HEADS) - 3, normal(HEADS), normal(SIZE)
        self.layer = dragonrt.DeltaLayer(*weights, key_heads=KEY_HEADS)
        self.pool = self.layer.new_pool(ROWS + 1)

        # A graph reads these anew in each replay.
        self.prompts, self.drafts = (
            self.project(np.zeros((1, PROMPT_TOKENS), int)),
            self.project(np.zeros((ROWS, DRAFTS), int)),
        )
        self.slots, self.targets, self.rejected = xp.zeros((3, ROWS), np.int32)
        self.offsets = xp.zeros(ROWS + 1, np.int32)
        self._replay_prefill, self._replay_step = map(self._recorded, (self._prefill, self._step))

    def project(self, tokens: Any) -> list[Any]:
        """x, a, b and z."""
        return [table[self.xp.asarray(tokens)] for table in self.tables]

    def prefill(self, prompts: dict[int, list[int]]) -> None:
        """Each prompt follows the cached prefix, and ends in the slot that is its key."""
        tokens, spare = [x for prompt in prompts.values() for x in prompt], ROWS - len(prompts)
        self._fill(self.prompts, self.project([tokens + [0] * (PROMPT_TOKENS - len(tokens))]))
        offsets = np.cumsum([0, *map(len, prompts.values()), *[0] * spare])
        slots, targets = [PREFIX_SLOT] * len(prompts), list(prompts)
        self._fill([self.offsets], [offsets])
        self._fill([self.slots, self.targets], [x + [PADDING] * spare for x in (slots, targets)])
        self._replay_prefill()

    def step(self, rows: list[int], drafts: Any, kept: Any) -> None:
        """`drafts` [ROWS,DRAFTS] go through the layer, and all but `kept` [ROWS] are taken back."""
        self._fill(self.drafts, self.project(drafts))
        slots = [row if row in rows else PADDING for row in range(ROWS)]
        self._fill([self.slots, self.rejected], [slots, DRAFTS - kept])
        self._replay_step()

    def _prefill(self) -> None:
        x, a, b, z = self.prompts
        self.layer.prefill(
            x,
            a,
            b,
            z,
            self.pool,
            slots=self.slots,
            cu_seqlens=self.offsets,
            write_slots=self.targets,
        )

    def _step(self) -> None:
        x, a, b, z = self.drafts
        self.layer.step(x, a, b, z, self.pool, slots=self.slots)
        # A real model runs its other layers here, and counts the rejected drafts on the device.
        self.pool.rewind(self.slots, self.rejected)

    def _recorded(self, work: Callable[[], None]) -> Callable[[], None]:
        if self.xp is np:
            return work
        with dragonrt.capture() as graph:
            work()
        return graph.launch

    def _fill(self, buffers: list[Any], values: list[Any]) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            buffer[...] = self.xp.asarray(value)


def serve(xp: Any, requests: int = 10) -> list[float]:
    """Returns the relative error of each request's last state."""
    random = np.random.default_rng(0)
    server, errors = Server(xp, random), []

    def text(length: int) -> list[int]:
        return list(map(int, random.integers(VOCABULARY, size=length)))

    prefix = text(40)
    x, a, b, z = server.project([prefix])
    server.layer.prefill(x, a, b, z, server.pool, slots=xp.asarray([PREFIX_SLOT]))

    waiting = [text(int(random.integers(1, PROMPT_TOKENS // ROWS))) for _ in range(requests)]
    running: dict[int, list[int]] = {}  # each slot's tokens since the prefix
    while waiting or running:
        admitted = {row: waiting.pop() for row in range(ROWS) if waiting and row not in running}
        if admitted:
            server.prefill(admitted)
            running |= admitted
        drafts, kept = [text(DRAFTS) for _ in range(ROWS)], random.integers(1, DRAFTS + 1, ROWS)
        server.step(list(running), drafts, kept)
        for row, tokens in list(running.items()):
            tokens += drafts[row][: kept[row]]
            if len(tokens) >= 50:
                expected = server.layer.forward(*server.project([prefix + running.pop(row)])).state
                difference = server.pool.read([row]).state - expected
                errors.append(float((difference**2).sum() / (expected**2).sum()) ** 0.5)
    return errors


def main() -> None:
    try:
        import cupy as xp

        xp.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        xp = np
    errors = serve(xp)
    print(f"Served {len(errors)} requests on {xp.__name__}; the largest error is {max(errors):.1e}")


if __name__ == "__main__":
    main()
