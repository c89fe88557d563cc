"""The steps that a chunk of recurrent attention is made of, forward and backward.

Every array is a batch of matrices, [B,H,rows,columns].
"""

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias

from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.choose import Operands
from dragonrt.ops.matmul.configs import GRAM, GRAM_SECOND, Access, Loaded, Tiled, TwoProducts, Types
from dragonrt.ops.matmul.params import ADD, BLEND, KEEP, KEEP_LOWER, STORE
from dragonrt.ops.matmul.product import (
    gram,
    product,
    split_count,
    split_product,
    streamed_product,
    two_products,
)
from dragonrt.ops.params import any_floats
from dragonrt.ops.recurrent import params
from dragonrt.ops.recurrent.chunking import UNWEIGHED, Ramp
from dragonrt.ops.recurrent.configs import DecayGrad, Mask, StateScan, Weigh
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import Packed, Struct
from dragonrt.runtime.script import SCRATCH, Script
from dragonrt.runtime.sizes import ceil_div, round_up

# The most heads that one accumulator sums under "highest". Only the value's gradient sums over
# heads, and the bias of these 4,096 terms is an eighth of its error limit.
_MOST_SUMMED_HEADS = 8
_PART_OVERHEAD = 8  # the time to store and add up one part of a split sum, in steps of the sum
_LARGE_WEIGHED = 2**23  # elements, which still fill the card with a quarter of the threads
_BLEND_STORE, _BLEND_ADD = BLEND(alpha=1, beta=0), BLEND(alpha=1, beta=1)

Pair: TypeAlias = tuple[Layout, Layout]  # a and b of a b^T


class Setting(NamedTuple):
    element: DType
    exact: bool  # float32 under "highest"
    decay: Packed | None
    operand: DType  # what intermediates are stored as; they would outgrow float16
    limbs: int  # the bfloat16 numbers that an operand becomes, unless tensor cores take it as it is
    longest_sum: int  # tensor cores truncate as they accumulate, by about 3e-9 a term
    tensor_cores: bool = True  # otherwise no operand is rounded, on any card

    @classmethod
    def of(cls, element: DType, precision: str, decay: Layout | None) -> "Setting":
        exact = element == FLOAT32 and precision == "highest"
        operand, limbs = (BFLOAT16, 1) if element == BFLOAT16 else (FLOAT32, 2)
        packed = decay and params.DECAY(heads=any_floats(decay))
        return cls(element, exact, packed, operand, limbs, 1024 if exact else 65536)


class Steps:
    """Each method adds its launches to `script`."""

    def __init__(self, script: Script, setting: Setting, like: "Steps | None" = None) -> None:
        """A short chunk takes the kernels of the full one that it is `like`, and compiles none."""
        self.script, self.setting = script, setting
        self.scratch = script.scratch_rows
        self.products: list[Tiled] = []
        self._like = like
        self._operands: dict[tuple[Layout, Ramp], Layout] = {}

    def nested(self, like: "Steps | None" = None) -> "Steps":
        return Steps(self.script.nested(), self.setting, like)

    def weigh(self, x: Layout | None, out: Layout, ramp: Ramp = UNWEIGHED) -> Layout:
        """out = the weighed rows of x, or zeros. Sums over x's parts, and heads that out lacks."""
        parts, (batch, heads, rows, columns) = (x or out).ranked(5), out.shape
        config, threads_each = Weigh(parts.dtype, out.dtype), ceil_div(columns, 4)
        if self.setting.decay and out.size >= _LARGE_WEIGHED and threads_each >= 64:
            threads_each = ceil_div(threads_each, 4)
        call = params.WEIGH(
            x=parts,
            out=out,
            decay=self.setting.decay,
            ramp=params.RAMP(first=ramp.first, step=ramp.step),
            parts=parts.shape[0] if x else 0,
            heads_in_each=parts.shape[2] if heads == 1 else 1,
            batches=batch,
            heads=heads,
            rows=rows,
            columns=columns,
            threads_each=threads_each,
        )
        threads = batch * heads * rows * threads_each
        self.script.launch(config, ceil_div(threads, config.threads), call)
        return out

    def operand(self, x: Layout, ramp: Ramp = UNWEIGHED) -> Layout:
        """x weighed, in the type that the products want."""
        setting = self.setting
        unchanged = ramp == UNWEIGHED or setting.decay is None
        if unchanged and x.dtype in (setting.operand, setting.element):
            return x
        if (x, ramp) not in self._operands:
            self._operands[x, ramp] = self.weigh(x, self.scratch(setting.operand, *x.shape), ramp)
        return self._operands[x, ramp]

    def multiply(self, a: Layout, b: Layout, out: Layout, *, add: bool = False) -> None:
        """out (+)= a b^T, summed over heads that out lacks."""
        heads = a.shape[1]
        if heads <= _MOST_SUMMED_HEADS or not self.setting.exact or out.shape[1] > 1:
            self.product(a, b, out, BLEND, _BLEND_ADD if add else _BLEND_STORE)
            return
        for first in range(0, heads, _MOST_SUMMED_HEADS):
            count = min(_MOST_SUMMED_HEADS, heads - first)
            left, right = a.sliced(1, first, count), b.sliced(1, first, count)
            self.product(left, right, out, BLEND, _BLEND_ADD if add or first else _BLEND_STORE)

    def multiply_into_dense(self, a: Layout, b: Layout, out: Layout, *, add: bool = False) -> None:
        """`multiply` for each head, into a part of a dense, aligned array."""
        if out.dtype == BFLOAT16 and out.shape[3] % 8 == 0:
            self.product(a, b, out, ADD if add else STORE, None)
        else:
            self.multiply(a, b, out, add=add)

    def multiply_twice(self, first: Pair, second: Pair, out: Layout) -> None:
        """out = the sum of both a b^T, in bfloat16 on wgmma. The second pair has dense rows."""
        x = _by_head(*first)
        if out.shape[3] % 8:
            self.multiply(*first, out)
            self.multiply(*second, out, add=True)
            return
        config = self._reuse(_as(TwoProducts, self._kernel(x, out.dtype, STORE)), x)
        assert isinstance(config, TwoProducts)
        two_products(self.script, config, x, _by_head(*second), out.ranked(5))

    def multiply_onto(self, a: Layout, b: Layout, parts: Layout, ramp: Ramp, out: Layout) -> None:
        """out = a b^T + the weighed rows of `parts`, which are added in float32."""
        total = self.accumulator(out, wide=True)
        self.weigh(parts, total, ramp)
        self.multiply(a, b, total, add=True)
        self.round_into(total, out)

    def multiply_onto_in_one_pass(
        self, a: Layout, b: Layout, parts: Layout, ramp: Ramp, out: Layout
    ) -> None:
        """The same for bfloat16 panels, whose sums mostly have one part."""
        if out.shape[3] % 8 or not out.tileable:
            self.multiply_onto(a, b, parts, ramp, out)
            return
        if parts.shape[0] > 1:
            rows = self.weigh(parts, self.scratch(FLOAT32, *out.shape))
        else:
            rows = parts.view(parts.shape[1:], parts.strides[1:])
            self.script.precompile(Weigh(FLOAT32, FLOAT32))
        kind, packed_ramp = params.ADD_WEIGHED, params.RAMP(first=ramp.first, step=ramp.step)
        self.product(a, b, out, kind, kind(rows=rows, decay=self.setting.decay, ramp=packed_ramp))

    def accumulator(self, out: Layout, *, wide: bool) -> Layout:
        """Where to add up out's terms. With `wide` that is float32, until `round_into`."""
        return self.scratch(FLOAT32, *out.shape) if wide and out.dtype != FLOAT32 else out

    def round_into(self, total: Layout, out: Layout) -> None:
        if total is not out:
            self.weigh(total, out)

    def advance(
        self, before: Layout | None, after: Layout, query: Layout, rows: Layout, ramp: Ramp
    ) -> None:
        """after = d^n before + query^T (weighed rows). The two states may be one."""
        tokens = query.shape[2]
        if before != after and (before or not tokens):
            self.weigh(before, after)
        if not tokens:
            return
        a, b = query.transposed(), self.operand(rows, ramp).transposed()
        if before:
            carry = params.CARRY(decay=self.setting.decay, tokens=tokens)
            self.product(a, b, after, params.CARRY, carry)
            return
        self.multiply(a, b, after)
        if after.name == SCRATCH:  # one more chunk would carry it on, and must not compile
            self.script.precompile(self._kernel(_by_head(a, b), FLOAT32, params.CARRY))

    def scan(
        self,
        ends: tuple[Layout | None, Layout | None],
        query: Layout,
        weighed: Layout,
        kept: Layout,
        length: int,
        *,
        reverse: bool = False,
    ) -> None:
        """`advance` from end to end; `kept` [chunks,B,H,L,E] gets the state before each chunk."""
        x = _by_head(query.transposed(), weighed.transposed())
        config = _as(StateScan, self._kernel(x, kept.dtype, params.SCAN_ENDS))
        epilogue = params.SCAN_ENDS(
            first=ends[0],
            last=ends[1],
            decay=self.setting.decay,
            chunk_tokens=length,
            reverse=reverse,
        )
        # The chunks lie where a product's splits would, but one block goes through them all.
        product(self.script, config, x, kept.sliced(0, 0, 1), epilogue)

    def parts(self, a: Layout, b: Layout, *, lower: bool = False) -> Layout:
        """a b^T in parts, [splits,B,H,rows,columns]; with `lower`, as `mask` takes them."""
        x = _by_head(a, b, may_split=True, lower=lower)
        dtype, epilogue = (self.setting.operand, KEEP_LOWER) if lower else (FLOAT32, KEEP)
        config = self._reuse(self._kernel(x, dtype, epilogue), x)
        parts = self._new_parts(x, self._split_count(config, x))
        product(self.script, config, x, parts, None)
        return parts

    def dots(self, query: Layout, state: Layout | None = None) -> tuple[Layout, Layout | None]:
        """The parts of q q^T for `mask`, and those of q state."""
        x = _by_head(query, query, may_split=True, lower=True)
        recall = state and _by_head(query, state.transposed())
        like_gram = self._like.products[len(self.products)] is GRAM if self._like else None
        if not (choose.gram_serves(self.script.target, x.a) if like_gram is None else like_gram):
            dots = self.parts(query, query, lower=True)
        elif recall and choose.gram_serves_second(recall.b):
            self.products.append(GRAM)
            splits = self._split_count(
                GRAM, x, 1 + ceil_div(recall.b.shape[3], GRAM_SECOND.columns)
            )
            dots, recalled = self._new_parts(x, splits), self._new_parts(recall, splits)
            gram(self.script, x.a, dots, (recall.b, recalled))
            return dots, recalled
        else:
            self.products.append(GRAM)
            dots = self._new_parts(x, self._split_count(GRAM, x))
            gram(self.script, x.a, dots)
        return dots, state and self.parts(query, state.transposed())

    def mask(
        self,
        dots: Layout,
        tokens: int,
        gradients: Layout | None = None,
        partials: Layout | None = None,
        kept: Layout | None = None,
    ) -> list[Layout]:
        """P of kernels/recurrent/mask.cuh and, given the parts of G v^T, W.

        Without a decay, a forward pass may leave P in `kept`, as the backward pass's `dots`.
        """
        (batch, heads), dtype = dots.shape[1:3], self.setting.operand
        results = [kept or self.scratch(dtype, *dots.shape[1:])]
        if gradients:
            results.append(self.scratch(dtype, *dots.shape[1:]))
        squares = math.comb(ceil_div(tokens, Mask.side) + 1, 2)
        call = params.MASK(
            queries=dots,
            gradients=gradients,
            p=results[0],
            w=results[-1],
            partials=partials,
            decay=self.setting.decay,
            query_parts=dots.shape[0],
            gradient_parts=gradients.shape[0] if gradients else 0,
            heads=heads,
            tokens=tokens,
            squares=squares,
        )
        self.script.launch(Mask(dtype, gradients is not None), batch * heads * squares, call)
        return [x.shaped(batch, heads, tokens, tokens) for x in results]

    def decay_grad(self, x: Layout, y: Layout, ramp: Ramp, partials: Layout) -> None:
        """Adds the derivative of sum(weighed x * y) by the decay to `partials`; x may be parts."""
        parts, (batch, heads, rows, columns) = x.ranked(5), y.shape
        blocks = min(DecayGrad.partials, ceil_div(rows, 8))
        call = params.DECAY_GRAD(
            x=parts,
            y=y,
            partials=partials,
            decay=self.setting.decay,
            ramp=params.RAMP(first=ramp.first, step=ramp.step),
            parts=parts.shape[0],
            heads=heads,
            rows=rows,
            columns=columns,
            blocks=blocks,
        )
        self.script.launch(DecayGrad(x.dtype, y.dtype), batch * heads * blocks, call)

    def product(
        self, a: Layout, b: Layout, out: Layout, kind: Struct, epilogue: Packed | None
    ) -> None:
        """`multiply` with any epilogue."""
        x = _over_heads(a, b) if out.shape[1] < a.shape[1] else _by_head(a, b)
        config = self._reuse(self._kernel(x, out.dtype, kind), x)
        product(self.script, config, x, out.ranked(5), epilogue)

    def product_with_twin(
        self, a: Layout, b: Layout, out: Layout, twin: Layout, kind: Struct, **fields: Any
    ) -> None:
        """`product` for each head, whose epilogue reads a twin and has these other fields."""
        x, epilogue = _by_head(a, b), kind(twin=twin, **fields)
        types = Types(a.dtype, b.dtype, out.dtype, kind)
        if config := choose.streamed_kernel(self.script.target, types, x):
            streamed_product(self.script, config, x, out, twin, epilogue)
        else:
            self.product(a, b, out, kind, epilogue)

    def long_product(self, a: Layout, b: Layout, out: Layout) -> None:
        """`multiply` for a sum that may be too long for one accumulator, or to fill the card."""
        x = _over_heads(a, b) if out.shape[1] < a.shape[1] else _by_head(a, b)
        x, inner = x._replace(may_split=True), self.script.nested()
        config = self._kernel(x, out.dtype, BLEND)
        splits = split_count(config, x, inner.target.sm_count, self.setting.longest_sum)
        split_product(inner, config, x, out.ranked(4), _BLEND_STORE, splits)
        self.script.include(inner)

    def _kernel(self, x: Operands, output: DType, epilogue: Struct) -> Tiled:
        target, left, right = self.script.target, x.a.dtype, x.b.dtype
        limbs = 1 if left == right != FLOAT32 else self.setting.limbs
        types = Types(left, right, output, epilogue, limbs)
        if target.arch.features["mma"] and self.setting.tensor_cores:
            return choose.tensor_core_kernel(target, types, x)
        return choose.multiply_add_kernel(target, types, x)

    def _reuse(self, own: Tiled, x: Operands) -> Tiled:
        """The kernel that the full chunk has for this product if that can serve, else `own`."""
        config = self._like.products[len(self.products)] if self._like else own
        if config is not own and isinstance(config, Loaded):
            # A vector may reach past the last token, which only scratch arrays pad with zeros.
            for access, operand in ((config.left_access, x.a), (config.right_access, x.b)):
                if access == Access.VECTORS != choose.access(operand) and operand.name != SCRATCH:
                    config = own
        self.products.append(config)
        return config

    def _new_parts(self, x: Operands, splits: int) -> Layout:
        shape, dtype = (x.a.shape[3], x.b.shape[3]), FLOAT32
        if x.lower:
            shape, dtype = (round_up(shape[0], Mask.side),) * 2, self.setting.operand
        return self.scratch(dtype, splits, *x.a.shape[:2], *shape)

    def _split_count(self, config: Tiled, x: Operands, products: int = 1) -> int:
        """`split_count` or, if that leaves much of the last wave idle, a few more.

        The launch has so many `products` like x.
        """
        if products > 1:
            x = x._replace(a=x.a.view((products * x.a.shape[0], *x.a.shape[1:]), x.a.strides))
        sm_count, steps = self.script.target.sm_count, ceil_div(x.a.shape[4], config.step_terms)
        least, choices = split_count(config, x, sm_count, self.setting.longest_sum), steps // 32
        if choices < 2:
            return least
        resident, tiles = sm_count * config.resident, x.tiles(config.rows, config.columns)

        def cost(splits: int) -> int:
            return ceil_div(splits * tiles, resident) * (ceil_div(steps, splits) + _PART_OVERHEAD)

        return min(range(least, least + min(3, choices)), key=cost)


def _as(kind: type[Tiled], tiled: Tiled) -> Tiled:
    """Another kernel on the same main loop, with the same tiles."""
    return kind(*(getattr(tiled, field.name) for field in dataclasses.fields(tiled)))


def _by_head(a: Layout, b: Layout, may_split: bool = False, lower: bool = False) -> Operands:
    """A product for each head: [B,H,1,row,term]."""
    return Operands(a.with_axis(2), b.with_axis(2), may_split, lower)


def _over_heads(a: Layout, b: Layout) -> Operands:
    """The heads as the addends of one product: [B,1,H,row,term]."""
    return Operands(a.with_axis(1), b.with_axis(1))
