"""The steps that a chunk of recurrent attention is made of, forward and backward.

Every array is a batch of matrices, [B,H,rows,columns].
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.configs import GRAM, Access, Loaded, Tiled, Types
from dragonrt.ops.matmul.product import Product, split_count
from dragonrt.ops.recurrent.chunking import UNWEIGHED, Ramp
from dragonrt.ops.recurrent.configs import Mask, Slope, StateScan, Weigh
from dragonrt.ops.script import (
    SCRATCH,
    Addresses,
    Field,
    Ref,
    Script,
    Step,
    any_floats,
    structure,
    view,
    wide,
)
from dragonrt.ops.sizes import ceil_div, round_up
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType

_CARRY = "recurrent::Carry"
# In one accumulator under "highest". Only the value's gradient sums over heads, and the bias of
# these 4,096 terms is an eighth of its limit.
_MOST_SUMMED_HEADS = 8


class Setting(NamedTuple):
    target: choose.Target
    element: DType
    exact: bool  # float32 under "highest"
    decay: Ref | None

    @property
    def operand(self) -> DType:
        """What intermediates are stored as. They outgrow float16."""
        return BFLOAT16 if self.element == BFLOAT16 else FLOAT32

    @property
    def limbs(self) -> int:
        """The bfloat16 numbers that an operand becomes, unless tensor cores take it as it is."""
        return 1 if self.element == BFLOAT16 else 2

    @property
    def longest_sum(self) -> int:
        """Tensor cores truncate as they accumulate, which biases a sum by about 3e-9 a term."""
        return 1024 if self.exact else 65536


class Steps(Script):
    def __init__(
        self, setting: Setting, outer: Script | None = None, like: "Steps | None" = None
    ) -> None:
        """A short chunk takes the kernels of the whole one that it is `like`."""
        super().__init__(outer)
        self.products: list[Tiled] = []
        self._like = like
        self.setting = setting
        self.decay = any_floats(setting.decay)
        self._operands: dict[tuple[Ref, Ramp], Ref] = {}

    def weigh(self, x: Ref | None, out: Ref, ramp: Ramp = UNWEIGHED) -> Ref:
        """out = the weighed rows of x, or zeros. Sums over x's parts, and heads that out lacks."""
        parts = (x or out).ranked(5)
        counts = parts.shape[0] if x else 0, parts.shape[2] if out.shape[1] == 1 else 1, *out.shape
        config = Weigh(parts.layout.dtype, out.layout.dtype)
        blocks = ceil_div(math.prod(out.shape[:3]) * ceil_div(out.shape[3], 4), config.threads)
        self.launch(config, blocks, parts, out, *self.decay, *ramp, *counts)
        return out

    def operand(self, x: Ref, ramp: Ramp = UNWEIGHED) -> Ref:
        """x weighed, in the type that the products want."""
        unchanged = ramp == UNWEIGHED or self.setting.decay is None
        if unchanged and x.layout.dtype in (self.setting.operand, self.setting.element):
            return x
        if (x, ramp) not in self._operands:
            self._operands[x, ramp] = self.weigh(
                x, self.scratch(self.setting.operand, *x.shape), ramp
            )
        return self._operands[x, ramp]

    def multiply(self, a: Ref, b: Ref, out: Ref, *, add: bool = False) -> None:
        """out (+)= a b^T, summed over heads that out lacks."""
        heads = a.shape[1]
        at_once = _MOST_SUMMED_HEADS if self.setting.exact and out.shape[1] == 1 else heads
        for first in range(0, heads, at_once):
            left, right = (_heads_of(x, first, at_once) for x in (a, b))
            blend = struct.pack("=2f", 1, add or first > 0)
            self._multiply(left, right, out, "matmul::Blend", blend)

    @contextmanager
    def summed(self, out: Ref, *, wide: bool) -> Iterator[Ref]:
        """Where to add up out's terms. With `wide`, that is in float32, to be rounded once."""
        if wide and out.layout.dtype != FLOAT32:
            total = self.scratch(FLOAT32, *out.shape)
            yield total
            self.weigh(total, out)
        else:
            yield out

    def advance(self, before: Ref | None, after: Ref, query: Ref, rows: Ref, ramp: Ramp) -> None:
        """after = d^n before + query^T (weighed rows). The two states may be one."""
        tokens = query.shape[2]
        if before != after and (before or not tokens):
            self.weigh(before, after)
        if tokens:
            a, b = query.transposed(), self.operand(rows, ramp).transposed()
            if before:
                self._multiply(a, b, after, _CARRY, *self.decay, wide(tokens))
                return
            self.multiply(a, b, after)
            if after.name == SCRATCH:  # one more chunk would carry it on, and must not compile
                self.foresee(self._kernel(_operands(a, b, summed=False), FLOAT32, _CARRY))

    def scan(
        self,
        ends: tuple[Ref | None, Ref | None],
        query: Ref,
        weighed: Ref,
        kept: Ref,
        length: int,
        *,
        reverse: bool = False,
    ) -> None:
        """`advance` from end to end; `kept` [chunks,B,H,L,E] gets the state before each chunk."""
        a, b = query.transposed(), weighed.transposed()
        x = _operands(a, b, summed=False)
        config = StateScan(**vars(self._kernel(x, kept.layout.dtype, "recurrent::ScanEnds")))
        # The chunks lie where a product's splits would, but they are all one block's.
        one = kept._replace(layout=kept.layout.view((1, *kept.shape[1:]), kept.layout.strides))
        views = (view(state, 4) for state in ends)
        self._product(config, x, (a, b, one), *views, *self.decay, length, reverse)

    def parts(self, a: Ref, b: Ref, *, lower: bool = False) -> Ref:
        """a b^T in parts, [splits,B,H,rows,columns]; with `lower`, as `mask` takes them."""
        x = _operands(a, b, summed=False)._replace(may_split=True, lower=lower)
        dtype = self.setting.operand if lower else FLOAT32
        config: Tiled = GRAM
        if not (lower and a == b and choose.gram_serves(self.setting.target, x.a)):
            config = self._kernel(x, dtype, "matmul::KeepLower" if lower else "matmul::Keep")
        config = self._settle(config, x, (a, b))
        splits = self._split_count(config, x)
        rows, columns = (round_up(m.shape[2], Mask.side if lower else 1) for m in (a, b))
        parts = self.scratch(dtype, splits, *a.shape[:2], rows, columns)
        self._product(config, x, (a, b, parts), bytes(8))
        return parts

    def mask(self, query: Ref, gradients: Ref | None = None, slots: Ref | None = None) -> list[Ref]:
        """P of kernels/recurrent/mask.cuh and, given the parts of G v^T, W."""
        (batch, heads, tokens, _), dots = query.shape, self.parts(query, query, lower=True)
        wanted = 2 if gradients else 1
        results = [self.scratch(self.setting.operand, *dots.shape[1:]) for _ in range(wanted)]
        squares = math.comb(ceil_div(tokens, Mask.side) + 1, 2)
        self.launch(
            Mask(self.setting.operand, backward=gradients is not None),
            batch * heads * squares,
            *(dots, view(gradients, 5), results[0], results[-1], view(slots, 3), *self.decay),
            *(dots.shape[0], gradients.shape[0] if gradients else 0, heads, tokens, squares),
        )
        return [x.shaped(batch, heads, tokens, tokens) for x in results]

    def slope(self, x: Ref, y: Ref, ramp: Ramp, slots: Ref) -> None:
        """Adds the derivative of sum(weighed x * y) by the decay to `slots`; x may be parts."""
        parts, (batch, heads, rows, columns) = x.ranked(5), y.shape
        blocks = min(Slope.slots, ceil_div(rows, 8))
        fields = parts, y, slots, *self.decay, *ramp, parts.shape[0], heads, rows, columns, blocks
        self.launch(Slope(x.layout.dtype, y.layout.dtype), batch * heads * blocks, *fields)

    def _multiply(self, a: Ref, b: Ref, out: Ref, epilogue: str, *fields: Field) -> None:
        x = _operands(a, b, summed=out.shape[1] < a.shape[1])
        config = self._settle(self._kernel(x, out.layout.dtype, epilogue), x, (a, b))
        self._product(config, x, (a, b, out.ranked(5)), *fields)

    def _kernel(self, x: choose.Operands, output: DType, epilogue: str) -> Tiled:
        target = self.setting.target
        native = x.a.dtype == x.b.dtype != FLOAT32
        limbs = 1 if native else self.setting.limbs
        types = Types(x.a.dtype, x.b.dtype, output, epilogue, limbs)
        if target.arch.features["mma"]:
            return choose.tensor_core_kernel(target, types, x)
        return choose.multiply_add_kernel(target, types, x)

    def _settle(self, own: Tiled, x: choose.Operands, arrays: tuple[Ref, Ref]) -> Tiled:
        config = self._like.products[len(self.products)] if self._like else own
        if isinstance(config, Loaded):
            # A vector may reach past the last token, which only scratch arrays pad with zeros.
            accesses = config.left_access, config.right_access
            for access, operand, array in zip(accesses, (x.a, x.b), arrays, strict=True):
                if access == Access.VECTORS != choose.access(operand) and array.name != SCRATCH:
                    config = own
        self.products.append(config)
        return config

    def _split_count(self, config: Tiled, x: choose.Operands) -> int:
        """`split_count` or, if that leaves much of the last wave idle, a few more."""
        steps = ceil_div(x.a.shape[4], config.step_terms)
        multiprocessors = self.setting.target.multiprocessors
        places = multiprocessors * config.resident
        tiles = x.tiles(config.rows, config.columns)
        least = split_count(config, x, multiprocessors, self.setting.longest_sum)
        overhead = 8  # of storing and adding a part, in steps

        def cost(splits: int) -> int:
            return ceil_div(splits * tiles, places) * (ceil_div(steps, splits) + overhead)

        return min(range(least, least + max(1, min(3, steps // 32))), key=cost)

    def _product(
        self, config: Tiled, x: choose.Operands, arrays: tuple[Ref, Ref, Ref], *fields: Field
    ) -> None:
        epilogue = structure(*fields)

        def bind(device: Device) -> Step:
            product = Product(device, config, x, arrays[2].layout)

            def step(stream: int, addresses: Addresses) -> None:
                a, b, c = (array.address(addresses) for array in arrays)
                product.launch(stream, *product.arguments(a, b, c, epilogue(addresses)))

            return step

        self.add(config, bind)


def _heads_of(x: Ref, first: int, most: int) -> Ref:
    batch, heads, *matrix = x.shape
    shape, offset = (batch, min(most, heads - first), *matrix), first * x.layout.strides[1]
    return Ref(x.name, x.layout.view(shape, x.layout.strides, offset), x.offset + offset)


def _operands(a: Ref, b: Ref, *, summed: bool) -> choose.Operands:
    """As [outer, inner, addend, row, term], with the heads as addends if they are summed."""
    axes = (1, 0, 2, 3, 4) if summed else (1, 2, 0, 3, 4)
    return choose.Operands(a.layout.batched().permuted(*axes), b.layout.batched().permuted(*axes))
