"""A kernel's parameter structures, declared once by field name.

    CALL = Struct("gdn::gather::Call", source=View(4), target=View(4), tokens=I32, scale=F32)
    CALL(source=x, target=copy, tokens=tokens, scale=Scalar("scale"))

The declaration packs the bytes, and also gives the assertions by which the compiler holds the C++
structure to the same offsets. What changes from call to call is left as a hole in the bytes.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from dragonrt.runtime.layout import Layout, Scalar, Shape
from dragonrt.runtime.sizes import round_up

_new = tuple.__new__


class Field(NamedTuple):
    """A C++ type, as a format of the `struct` module."""

    format: str
    alignment: int

    @property
    def size(self) -> int:
        return struct.calcsize(f"={self.format}")


I32, I64 = Field("i", 4), Field("q", 8)
F32, F64 = Field("f", 4), Field("d", 8)  # a float also takes a Scalar
POINTER = Field("q", 8)  # takes a Layout, whose strides are not passed
TENSOR_MAP = Field("128s", 64)


def View(rank: int) -> Field:  # noqa: N802
    """common::View: a Layout's address and strides."""
    return Field("q" * (1 + rank), 8)


def I64s(count: int) -> Field:  # noqa: N802
    """An array, which takes a tuple."""
    return Field("q" * count, 8)


class TensorMapShape(NamedTuple):
    """A tiled TMA descriptor less its address, innermost axis first. Lines of 128 bytes swizzle."""

    item_bytes: int
    sizes: Shape
    strides: Shape  # in bytes, from the second axis on
    box: Shape


class TensorMap(NamedTuple):
    """A TMA descriptor whose base is `offset` bytes after the call's array `name`."""

    name: str
    offset: int
    shape: TensorMapShape


class Packed(NamedTuple):
    """A structure's bytes, and their holes. Each hole starts with its own offset in the bytes."""

    constant: bytes
    addresses: list[tuple[int, str, int]]  # of an array, and so many bytes on
    scalars: list[tuple[int, str]]
    tensor_maps: list[tuple[int, TensorMap]]


class Struct:
    """A C++ structure with its fields in their order. None stands for a field of zeros."""

    def __init__(self, name: str, /, **fields: "Field | Struct") -> None:
        self.name = name
        self.alignment: int = max((x.alignment for x in fields.values()), default=1)
        self._kinds = fields
        self._fields: list[tuple[str, int, tuple[Any, ...]]] = []  # name, offset, zeros
        formats, end = [], 0
        for field, kind in fields.items():
            offset = round_up(end, kind.alignment)
            own = kind.format if isinstance(kind, Field) else f"{kind.size}s"
            formats.append(f"{offset - end}x{own}")
            self._fields.append((field, offset, struct.unpack(f"={own}", bytes(kind.size))))
            end = offset + kind.size
        self.size: int = max(1, round_up(end, self.alignment))
        self._pack = struct.Struct(f"={''.join(formats)}{self.size - end}x").pack

    def __repr__(self) -> str:
        return self.name

    def __call__(self, **given: Any) -> Packed:
        if len(given) != len(self._fields):
            raise TypeError(f"{self}: expected the fields {list(self._kinds)}, got {list(given)}")
        values: list[Any] = []
        addresses, scalars, maps = [], [], []
        for field, at, zeros in self._fields:
            value = given[field]
            kind = type(value)
            if kind is int:
                values.append(value)
            elif kind is Layout:
                addresses.append((at, value.name, value.offset))
                values += (0, *value.strides) if len(zeros) > 1 else zeros
            elif value is None:
                values += zeros
            elif kind is Packed:
                constant, inner_addresses, inner_scalars, inner_maps = value
                values.append(constant)
                for start, name, offset in inner_addresses:
                    addresses.append((at + start, name, offset))
                for start, name in inner_scalars:
                    scalars.append((at + start, name))
                for start, tensor_map in inner_maps:
                    maps.append((at + start, tensor_map))
            elif kind is Scalar:
                scalars.append((at, value.name))
                values += zeros
            elif kind is TensorMap:
                maps.append((at, value))
                values += zeros
            elif kind is tuple:
                values += value
            else:
                values.append(value)
        return _new(Packed, (self._pack(*values), addresses, scalars, maps))

    def members(self) -> Iterator[tuple[str, int, int]]:
        """The name, offset and size of every field, nested ones too, as C++ would name them."""
        for field, offset, _ in self._fields:
            kind = self._kinds[field]
            yield field, offset, kind.size
            if isinstance(kind, Struct):
                for inner, start, size in kind.members():
                    yield f"{field}.{inner}", offset + start, size


def assertions(kernel: str, parameters: tuple[Field | Struct, ...]) -> str:
    """C++ that compiles only if the kernel's parameters are laid out as these declare."""
    lines = [f"DRAGONRT_ASSERT_COUNT({kernel}, {len(parameters)});"]
    for index, parameter in enumerate(parameters):
        lines.append(f"DRAGONRT_ASSERT_SIZE({kernel}, {index}, {parameter.size});")
        for field, offset, size in parameter.members() if isinstance(parameter, Struct) else ():
            lines.append(f"DRAGONRT_ASSERT_FIELD({kernel}, {index}, {field}, {offset}, {size});")
    return "\n".join(lines)
