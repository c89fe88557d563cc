"""Several launches, written down once for a call's layouts and replayed for its addresses."""

import array
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from dragonrt.ops.sizes import round_up
from dragonrt.runtime.arrays import Layout, Shape, dense_layout
from dragonrt.runtime.device import Device, KernelConfig
from dragonrt.runtime.dtypes import GPU_FLOATS, DType

Addresses: TypeAlias = Mapping[str, int]  # of a call's arrays, by name
Moves: TypeAlias = Mapping[str, tuple[str, int]]  # a name for so many bytes after another
Step: TypeAlias = Callable[[int, Addresses], None]  # takes a stream

SCRATCH = "scratch"
_SCRATCH_ALIGNMENT = 256


class Ref(NamedTuple):
    """An array that starts `offset` bytes after the call's array `name`."""

    name: str
    layout: Layout
    offset: int = 0

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def address(self, addresses: Addresses) -> int:
        return addresses[self.name] + self.offset

    def transposed(self) -> "Ref":
        return self._replace(layout=self.layout.transposed())

    def ranked(self, rank: int) -> "Ref":
        """With as many leading axes of size one as make up `rank`."""
        return self.shaped(*self.layout.batched(rank - len(self.shape)).shape)

    def shaped(self, *shape: int) -> "Ref":
        """Cut to `shape`, or repeated along its axes of size one, leading ones being added."""
        own = self.layout.batched(len(shape) - len(self.shape))
        strides = (stride if n > 1 else 0 for n, stride in zip(own.shape, own.strides, strict=True))
        return self._replace(layout=own.view(shape, tuple(strides)))


class Pointer(NamedTuple):
    """An array without its strides."""

    to: Ref


Field: TypeAlias = Ref | Pointer | bytes | int


def view(ref: Ref | None, rank: int) -> Field:
    """A common::View that may be null."""
    return ref or bytes(8 + 8 * rank)


def any_floats(ref: Ref | None) -> tuple[Field, ...]:
    """A vector or a matrix as common::AnyFloats."""
    if ref is None:
        return (bytes(32),)
    return ref, bytes(16 - 8 * len(ref.shape)), wide(GPU_FLOATS.index(ref.layout.dtype))


def wide(number: int) -> bytes:
    return struct.pack("=q", number)


def structure(*fields: Field) -> Callable[[Addresses], bytes]:
    """Packs a kernel's structure: a Ref is an address and its strides, an int has 32 bits."""
    constant, places = b"", []
    for field in fields:
        if isinstance(field, Ref | Pointer):
            ref, strides = (
                (field, field.layout.strides) if isinstance(field, Ref) else (field.to, ())
            )
            places.append((len(constant) // 8, ref.name, ref.offset))
            field = b"".join(map(wide, (0, *strides)))
        constant += field if isinstance(field, bytes) else struct.pack("=i", field)
    words = array.array("q", constant + bytes(-len(constant) % 8))

    def packed(addresses: Addresses) -> bytes:
        filled = words[:]
        for index, name, offset in places:
            filled[index] = addresses[name] + offset
        return filled.tobytes()

    return packed


class Script:
    """Needs no card until it is bound, so the catalog can read its kernels off it."""

    def __init__(self, outer: "Script | None" = None) -> None:
        """The scratch arrays of `outer` stay intact while this one runs."""
        self.configs: dict[KernelConfig, None] = {}
        self.scratch_bytes: int = outer.scratch_bytes if outer else 0
        self._needed_bytes = 0
        self._has_scratch = False
        self._binders: list[Callable[[Device], Step]] = []
        self._bound: dict[Device, Step] = {}

    def scratch(self, dtype: DType, *shape: int) -> Ref:
        """Uninitialised. Its rows are padded, so that each starts at a multiple of 16 bytes."""
        padded = dense_layout(None, (*shape[:-1], round_up(shape[-1], 8)), dtype)
        ref = Ref(SCRATCH, padded.view(shape, padded.strides), self.scratch_bytes)
        self._has_scratch = True
        self.scratch_bytes += round_up(math.prod(padded.shape) * dtype.itemsize, _SCRATCH_ALIGNMENT)
        return ref

    def add(self, config: KernelConfig, bind: Callable[[Device], Step]) -> None:
        self.configs[config] = None
        self._binders.append(bind)

    def foresee(self, config: KernelConfig) -> None:
        """A kernel that is compiled with the others, though only a longer call launches it."""
        self.configs[config] = None

    def launch(self, config: KernelConfig, blocks: int, *fields: Field) -> None:
        """Of a kernel whose one parameter is the structure of these fields."""
        packed = structure(*fields)

        def bind(device: Device) -> Step:
            launch = device.prepare(config, blocks)
            launch.pack([packed(defaultdict(int))])  # checks the structure's size, once
            submit = launch.submit
            return lambda stream, addresses: submit(stream, packed(addresses))

        if blocks:
            self.add(config, bind)

    def include(self, inner: "Script", moves: Moves) -> None:
        def bind(device: Device) -> Step:
            step = inner._step(device)

            def moved(stream: int, addresses: Addresses) -> None:
                changes = {name: addresses[base] + n for name, (base, n) in moves.items()}
                step(stream, {**addresses, **changes})

            return moved

        self.configs |= inner.configs
        self._has_scratch |= inner._has_scratch
        self._needed_bytes = max(self._needed_bytes, inner.scratch_bytes)
        self._binders += [bind] if moves else inner._binders

    def bind(self, device: Device) -> Callable[[int, dict[str, int]], None]:
        """Compiles every kernel. The result takes a stream and addresses, inside `Device.on`."""
        for config in self.configs:
            device.prepare(config, 0)
        step = self._step(device)
        size = max(self.scratch_bytes, self._needed_bytes)

        def run(stream: int, addresses: dict[str, int]) -> None:
            addresses[SCRATCH], _kept = device.scratch(size)
            step(stream, addresses)

        return run if self._has_scratch else step

    def _step(self, device: Device) -> Step:
        if device not in self._bound:
            steps = [bind(device) for bind in self._binders]

            def in_turn(stream: int, addresses: Addresses) -> None:
                for step in steps:
                    step(stream, addresses)

            self._bound[device] = steps[0] if len(steps) == 1 else in_turn
        return self._bound[device]


def refs(layouts: Mapping[str, Layout | None]) -> dict[str, Any]:
    """A Ref for each of a call's arrays, and None for any other name."""
    return defaultdict(lambda: None, {name: x and Ref(name, x) for name, x in layouts.items()})
