"""A script bound to a card: what is left to do for each call is to fill the holes and launch."""

import struct
from array import array
from collections.abc import Callable
from typing import Any, TypeAlias

from dragonrt.runtime.device import Device, Kernel
from dragonrt.runtime.params import TENSOR_MAP, WORD
from dragonrt.runtime.script import Launch, Moves, Script
from dragonrt.runtime.streams import Stream

Values: TypeAlias = dict[str, Any]  # a call's addresses and numbers, by name

_put_float = struct.Struct("=f").pack_into
_TENSOR_MAP_WORDS = TENSOR_MAP.size // WORD


class BoundLaunch:
    __slots__ = ("_addresses", "_function", "_maps", "_pdl", "_scalars", "_sizes", "_words")

    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        config, blocks, (constant, self._addresses, self._scalars, self._maps), pdl = launch
        if len(constant) != kernel.argument_bytes:
            raise TypeError(f"{config}: the arguments are not its `parameters`")
        self._function, self._sizes = kernel.function, kernel.sizes(blocks)
        self._words, self._pdl = array("Q", constant), pdl and kernel.pdl

    def pack(self, device: Device, values: Values) -> "array[int]":
        words = self._words[:]
        for word, name, offset in self._addresses:
            words[word] = values[name] + offset
        for byte, name in self._scalars:
            _put_float(words, byte, values[name])
        for word, (name, offset, shape) in self._maps:
            words[word : word + _TENSOR_MAP_WORDS] = device.tensor_map(values[name] + offset, shape)
        return words

    def enqueue(self, device: Device, stream: int, values: Values) -> None:
        self._function.launch(self._sizes, self._pdl, stream, self.pack(device, values))

    def repeater(self, device: Device, values: Values) -> Callable[[Stream], None]:
        """Enqueues it any number of times, always on these values."""
        arguments = self.pack(device, values).tobytes()
        return device.repeater(self._function, self._sizes, self._pdl, arguments)


class BoundRepeat:
    __slots__ = ("_moves", "_steps")

    def __init__(self, steps: "list[Step]", moves: Moves) -> None:
        self._steps, self._moves = steps, moves

    def enqueue(self, device: Device, stream: int, values: Values) -> None:
        moved = values.copy()
        for name, (base, offset) in self._moves.items():
            moved[name] = values[base] + offset
        for step in self._steps:
            step.enqueue(device, stream, moved)


Step: TypeAlias = BoundLaunch | BoundRepeat


def bind(device: Device, script: Script) -> list[Step]:
    """Compiles every kernel first, so that nothing can fail once one has been enqueued."""
    kernels = device.kernels(script.target.arch)
    try:  # listing the configurations costs more than looking them up, and is seldom needed
        for config in script.precompiled:
            kernels[config]
        return _steps(script, kernels, {})
    except KeyError:
        pass
    device.compile(script.configs, script.target.arch)
    return _steps(script, kernels, {})


def _steps(
    script: Script, kernels: dict[Any, Kernel], done: dict[Script, list[Step]]
) -> list[Step]:
    steps = done[script] = []
    for step in script.steps:
        if isinstance(step, Launch):
            steps.append(BoundLaunch(kernels[step.config], step))
        else:
            inner = done.get(step.script) or _steps(step.script, kernels, done)
            steps.append(BoundRepeat(inner, step.moves))
    return steps
