"""A script bound to a card: what is left to do for each call is to fill the holes and launch."""

import struct
from array import array
from collections.abc import Callable
from typing import Any, TypeAlias

from dragonrt.runtime.device import Device, Kernel
from dragonrt.runtime.params import TENSOR_MAP, Packed
from dragonrt.runtime.script import Launch, Repeat, Script
from dragonrt.runtime.streams import Stream

Values: TypeAlias = dict[str, Any]  # a call's addresses and numbers, by name
Step: TypeAlias = Callable[[int, Values], None]  # takes a stream

_put_float = struct.Struct("=f").pack_into
_NO_TENSOR_MAP = bytes(TENSOR_MAP.size)
_WORD = 8  # the arguments are patched as an array of 64-bit words, which is the quickest way
_TENSOR_MAP_WORDS = TENSOR_MAP.size // _WORD


class BoundLaunch:
    __slots__ = (
        "_addresses",
        "_encode",
        "_maps",
        "_scalars",
        "_submit",
        "_words",
        "kernel",
        "shape",
    )

    def __init__(self, device: Device, kernel: Kernel, launch: Launch) -> None:
        _, blocks, (first, *others), pdl = launch
        assert isinstance(first, Packed)
        constant, addresses, scalars, maps = first
        if others:
            addresses, scalars, maps = addresses[:], scalars[:], maps[:]
        for argument in others:
            start = len(constant)
            if isinstance(argument, Packed):
                constant += argument.constant
                addresses += [(start + at, name, n) for at, name, n in argument.addresses]
                scalars += [(start + at, name) for at, name in argument.scalars]
                maps += [(start + at, x) for at, x in argument.tensor_maps]
            else:
                constant += _NO_TENSOR_MAP
                if argument:
                    maps.append((start, argument))
        if len(constant) != kernel.argument_bytes:
            raise TypeError(f"{launch.config}: the arguments are not its `parameters`")
        self.kernel, self.shape = kernel, kernel.shape(blocks, pdl)
        self._submit = kernel.function.submitter(self.shape)
        self._words = array("q", constant)
        self._addresses = [(at // _WORD, name, offset) for at, name, offset in addresses]
        self._scalars, self._maps, self._encode = scalars, maps, device.tensor_map

    def pack(self, values: Values) -> "array[int]":
        words = self._words[:]
        for index, name, offset in self._addresses:
            words[index] = values[name] + offset
        for at, name in self._scalars:
            _put_float(words, at, values[name])
        for at, (name, offset, shape) in self._maps:
            index = at // _WORD
            words[index : index + _TENSOR_MAP_WORDS] = self._encode(values[name] + offset, shape)
        return words

    def enqueue(self, stream: int, values: Values) -> None:
        self._submit(stream, self.pack(values))


def bind(device: Device, script: Script) -> list[Step]:
    """Compiles every kernel first, so that nothing can fail once one has been enqueued."""
    kernels = device.kernels(script.target.arch)
    bound: dict[Script, list[Step]] = {}

    def steps_of(script: Script) -> list[Step]:
        if script not in bound:
            bound[script] = [
                BoundLaunch(device, kernels[x.config], x).enqueue
                if isinstance(x, Launch)
                else _moved(steps_of(x.script), x)
                for x in script.steps
            ]
        return bound[script]

    try:  # listing the configurations costs more than looking them up, and is seldom needed
        for config in script.precompiled:
            kernels[config]
        return steps_of(script)
    except KeyError:
        device.compile(script.configs, script.target.arch)
        return steps_of(script)


def frozen(device: Device, script: Script, values: Values) -> Callable[[Stream], None]:
    """Enqueues a script of one launch, always on these values."""
    (launch,) = script.launches()
    bound = BoundLaunch(device, device.kernels(script.target.arch)[launch.config], launch)
    return device.repeater(bound.kernel.function, bound.shape, bound.pack(values).tobytes())


def _moved(steps: list[Step], repeat: Repeat) -> Step:
    def enqueue(stream: int, values: Values) -> None:
        moved = values.copy()
        for name, (base, offset) in repeat.moves.items():
            moved[name] = values[base] + offset
        for step in steps:
            step(stream, moved)

    return enqueue
