"""A kernel's parameter structures, declared once by field name.

    CALL = Struct("gdn::gather::Call", source=View(4), target=View(4), tokens=I32, scale=F32)
    CALL(source=x, target=copy, tokens=tokens, scale=Scalar("scale"))

The declaration packs the bytes, and also gives the assertions by which the compiler holds the C++
structure to the same offsets. What changes from call to call is left as a hole in the bytes.
"""

import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from dragonrt.runtime.layout import Scalar, Shape
from dragonrt.runtime.sizes import round_up

WORD = 8  # holes are filled in an array of 64-bit words, which is the quickest way
_new = tuple.__new__


class Field(NamedTuple):
    """A C++ type."""

    kind: str
    size: int
    alignment: int = WORD


I32, I64 = Field("i", 4, 4), Field("q", 8)
F32, F64 = Field("f", 4, 4), Field("d", 8)  # a float also takes a Scalar
WORD_SCALAR = Field("word", 8)  # takes a Scalar whose value is an integer from 0 to 2**64 - 1
POINTER = Field("pointer", 8)  # takes a Layout
TENSOR_MAP = Field("tensor map", 128, 64)


def View(rank: int) -> Field:  # noqa: N802
    """common::View, which takes a Layout: its address and then its strides."""
    return Field("view", 8 * (1 + rank))


def I64s(count: int) -> Field:  # noqa: N802
    """An array, which takes a tuple."""
    return Field("array", 8 * count)


# A tiled TMA descriptor less its address: an element's bytes, the sizes, the strides in bytes from
# the second axis on, and the box. The innermost axis comes first, and lines of 128 bytes swizzle.
TensorMapShape: TypeAlias = tuple[int, Shape, Shape, Shape]
# The same with its base, which is so many bytes after the call's array of this name.
TensorMap: TypeAlias = tuple[str, int, TensorMapShape]


class Packed(NamedTuple):
    """A structure's bytes, and their holes. Each hole starts with where it lies in the bytes."""

    constant: bytes
    addresses: list[tuple[int, str, int]]  # the word; an array, and so many bytes on
    scalars: list[tuple[int, str]]  # the byte
    tensor_maps: list[tuple[int, TensorMap]]  # the first word

    def add_holes(self, start: int, inner: "Packed") -> None:
        """Those of a structure that lies `start` bytes into this one."""
        words, (_, addresses, scalars, tensor_maps) = start // WORD, inner
        for word, name, offset in addresses:
            self.addresses.append((words + word, name, offset))
        for byte, name in scalars:
            self.scalars.append((start + byte, name))
        for word, tensor_map in tensor_maps:
            self.tensor_maps.append((words + word, tensor_map))


class Struct:
    """A C++ structure with its fields in their order. All but integers take None for zeros."""

    kind = "struct"

    def __init__(self, name: str, /, **fields: "Field | Struct") -> None:
        self.name = name
        self.alignment: int = max((x.alignment for x in fields.values()), default=1)
        self._members: list[tuple[str, int, Field | Struct]] = []
        # By kind, since a new length packs every launch anew and integers then cost no Python.
        self._layouts: list[tuple[str, int, Callable[..., bytes] | None]] = []
        self._others: list[tuple[str, int, Field | Struct]] = []
        formats, end = "", 0
        for field, kind in fields.items():
            offset = round_up(end, kind.alignment)
            is_number = kind in (I32, I64, F32, F64)
            formats += f"{offset - end}x{kind.kind if is_number else f'{kind.size}s'}"
            self._members.append((field, offset, kind))
            if kind.kind in ("view", "pointer"):
                strides = struct.Struct(f"=8x{kind.size // 8 - 1}q").pack
                self._layouts.append((field, offset // WORD, None if kind is POINTER else strides))
            elif kind not in (I32, I64):
                self._others.append((field, offset, kind))
            end = offset + kind.size
        self.size: int = max(1, round_up(end, self.alignment))
        self._pack = struct.Struct(f"={formats}{self.size - end}x").pack
        self._in_order = operator.itemgetter(*fields) if len(fields) > 1 else dict.values

    def __repr__(self) -> str:
        return self.name

    def __call__(self, **given: Any) -> Packed:
        if len(given) != len(self._members):
            names = [field for field, _, _ in self._members]
            raise TypeError(f"{self}: expected the fields {names}, got {list(given)}")
        addresses: list[tuple[int, str, int]] = []
        for field, word, pack_strides in self._layouts:
            x, given[field] = given[field], b""
            if x is not None:
                addresses.append((word, x.name, x.offset))
                if pack_strides:
                    given[field] = pack_strides(*x.strides)
        holes = _new(Packed, (b"", addresses, [], []))
        for field, offset, kind in self._others:
            x = given[field]
            if kind is F32 or kind is F64:
                if type(x) is Scalar:
                    holes.scalars.append((offset, x.name))
                    x = None
                given[field] = 0 if x is None else x
            elif x is None:
                given[field] = b""
            elif type(x) is Packed:
                holes.add_holes(offset, x)
                given[field] = x.constant
            elif kind is WORD_SCALAR:  # it is filled in like an address
                addresses.append((offset // WORD, x.name, 0))
                given[field] = b""
            elif kind is TENSOR_MAP:
                holes.tensor_maps.append((offset // WORD, x))
                given[field] = b""
            else:
                given[field] = struct.pack(f"={kind.size // 8}q", *x)
        return _new(Packed, (self._pack(*self._in_order(given)), *holes[1:]))

    def members(self) -> Iterator[tuple[str, int, int]]:
        """The name, offset and size of every field, nested ones too, as C++ would name them."""
        for field, offset, kind in self._members:
            yield field, offset, kind.size
            if isinstance(kind, Struct):
                for inner, start, size in kind.members():
                    yield f"{field}.{inner}", offset + start, size


def end_to_end(first: Packed, others: "tuple[Packed | TensorMap | None, ...]") -> Packed:
    """A kernel's arguments. None stands for a tensor map that it will not read."""
    constant, addresses, scalars, tensor_maps = first
    holes = _new(Packed, (b"", addresses[:], scalars[:], tensor_maps[:]))
    for argument in others:
        if isinstance(argument, Packed):
            holes.add_holes(len(constant), argument)
            constant += argument.constant
            continue
        if argument:
            holes.tensor_maps.append((len(constant) // WORD, argument))
        constant += bytes(TENSOR_MAP.size)
    return _new(Packed, (constant, *holes[1:]))


def assertions(kernel: str, parameters: tuple[Field | Struct, ...]) -> str:
    """C++ that compiles only if the kernel's parameters are laid out as these declare."""
    lines = [f"DRAGONRT_ASSERT_COUNT({kernel}, {len(parameters)});"]
    for index, parameter in enumerate(parameters):
        lines.append(f"DRAGONRT_ASSERT_SIZE({kernel}, {index}, {parameter.size});")
        for field, offset, size in parameter.members() if isinstance(parameter, Struct) else ():
            lines.append(f"DRAGONRT_ASSERT_FIELD({kernel}, {index}, {field}, {offset}, {size});")
    return "\n".join(lines)
