"""The steps that a chunk of recurrent attention is made of, forward and backward.

Every array is a batch of matrices, [B,H,rows,columns].
"""

import math
from typing import TypeAlias

from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.batched import Products, Setting, by_head, on_same_tiles
from dragonrt.ops.matmul.choose import Operands
from dragonrt.ops.matmul.configs import GRAM, GRAM_SECOND, Box, Tiled
from dragonrt.ops.matmul.params import KEEP, KEEP_LOWER, STORE
from dragonrt.ops.matmul.product import gram, pack_product, product, split_count, tensor_map
from dragonrt.ops.recurrent import params
from dragonrt.ops.recurrent.chunking import UNWEIGHED, Ramp
from dragonrt.ops.recurrent.configs import DecayGrad, Mask, QueryGradient, StateScan, Weigh
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import Packed
from dragonrt.runtime.script import SCRATCH, Script
from dragonrt.runtime.sizes import ceil_div, round_up

_PART_OVERHEAD = 8  # the time to store and add up one part of a split sum, in steps of the sum
_LARGE_WEIGHED = 2**23  # elements, which still fill the card with a quarter of the threads

Pair: TypeAlias = tuple[Layout, Layout]  # a and b of a b^T


class Steps(Products):
    """The products, with the steps that know of the decay, the state and the causal mask."""

    def __init__(
        self,
        script: Script,
        setting: Setting,
        decay: Packed | None = None,
        like: "Steps | None" = None,
    ) -> None:
        """A short chunk is `like` a full one. `decay` comes from `params.pack_decay`."""
        super().__init__(script, setting, like)
        self.decay, self.scratch = decay, script.scratch_rows
        self._operands: dict[tuple[Layout, Ramp], Layout] = {}

    def nested(self, like: "Steps | None" = None) -> "Steps":
        return Steps(self.script.nested(), self.setting, self.decay, like)

    def weigh(self, x: Layout | None, out: Layout, ramp: Ramp = UNWEIGHED) -> Layout:
        """out = the weighed rows of x, or zeros. Sums over x's parts, and heads that out lacks."""
        parts, (batch, heads, rows, columns) = (x or out).ranked(5), out.shape
        config, threads_each = Weigh(parts.dtype, out.dtype), ceil_div(columns, 4)
        if self.decay and out.size >= _LARGE_WEIGHED and threads_each >= 64:
            threads_each = ceil_div(threads_each, 4)
        call = params.WEIGH(
            x=parts,
            out=out,
            decay=self.decay,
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
        unchanged = ramp == UNWEIGHED or self.decay is None
        if unchanged and x.dtype in (setting.operand, setting.element):
            return x
        if (x, ramp) not in self._operands:
            self._operands[x, ramp] = self.weigh(x, self.scratch(setting.operand, *x.shape), ramp)
        return self._operands[x, ramp]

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
        self.product(a, b, out, kind, kind(rows=rows, decay=self.decay, ramp=packed_ramp))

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
            carry = params.CARRY(decay=self.decay, tokens=tokens)
            self.product(a, b, after, params.CARRY, carry)
            return
        self.multiply(a, b, after)
        if after.name == SCRATCH:  # one more chunk would carry it on, and must not compile
            self.script.precompile(self._kernel(by_head(a, b), FLOAT32, params.CARRY))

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
        x = by_head(query.transposed(), weighed.transposed())
        config = on_same_tiles(StateScan, self._kernel(x, kept.dtype, params.SCAN_ENDS))
        epilogue = params.SCAN_ENDS(
            first=ends[0],
            last=ends[1],
            decay=self.decay,
            chunk_tokens=length,
            reverse=reverse,
        )
        # The chunks lie where a product's splits would, but one block goes through them all.
        product(self.script, config, x, kept.sliced(0, 0, 1), epilogue)

    def parts(self, a: Layout, b: Layout, *, lower: bool = False) -> Layout:
        """a b^T in parts, [splits,B,H,rows,columns]; with `lower`, as `mask` takes them."""
        x = by_head(a, b, may_split=True, lower=lower)
        dtype, epilogue = (self.setting.operand, KEEP_LOWER) if lower else (FLOAT32, KEEP)
        config = self._reuse(self._kernel(x, dtype, epilogue), x)
        parts = self._new_parts(x, self._split_count(config, x))
        product(self.script, config, x, parts, None)
        return parts

    def dots(self, query: Layout, state: Layout | None = None) -> tuple[Layout, Layout | None]:
        """The parts of q q^T for `mask`, and those of q state."""
        x = by_head(query, query, may_split=True, lower=True)
        recall = state and by_head(query, state.transposed())
        like_gram = self._like.kernels[len(self.kernels)] is GRAM if self._like else None
        if not (choose.gram_serves(self.script.target, x.a) if like_gram is None else like_gram):
            dots = self.parts(query, query, lower=True)
        elif recall and choose.gram_serves_second(recall.b):
            self.kernels.append(GRAM)
            splits = self._split_count(
                GRAM, x, 1 + ceil_div(recall.b.shape[3], GRAM_SECOND.columns)
            )
            dots, recalled = self._new_parts(x, splits), self._new_parts(recall, splits)
            gram(self.script, x.a, dots, (recall.b, recalled))
            return dots, recalled
        else:
            self.kernels.append(GRAM)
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
            decay=self.decay,
            query_parts=dots.shape[0],
            gradient_parts=gradients.shape[0] if gradients else 0,
            heads=heads,
            tokens=tokens,
            squares=squares,
        )
        self.script.launch(Mask(dtype, gradients is not None), batch * heads * squares, call)
        return [x.shaped(batch, heads, tokens, tokens) for x in results]

    def query_gradient(
        self, earlier: Pair, own: Pair, later: Pair, out: Layout, partials: Layout | None
    ) -> None:
        """The products of kernels/recurrent/query_gradient.cuh, and the decay's terms with rho."""
        x = by_head(*own)
        # It applies no epilogue, but a fused one such as STORE gives it the registers it needs.
        config = self._reuse(on_same_tiles(QueryGradient, self._kernel(x, out.dtype, STORE)), x)

        def pack(pair: Pair, right: Box) -> Packed:
            operands = by_head(*pair)
            call, _ = pack_product(config, operands, out.ranked(5), None)
            a, b = tensor_map(operands.a, Box(64, config.rows)), tensor_map(operands.b, right)
            return params.PRODUCT(a=a, b=b, call=call)

        call = params.QUERY_GRADIENT(
            earlier=pack(earlier, Box(64, config.columns)),
            own=pack(own, Box(64, 64, by_rows=True)),
            later=pack(later, Box(64, config.columns)),
            partials=partials,
            decay=self.decay,
        )
        blocks = min(self.script.target.sm_count, DecayGrad.partials)  # each has its own slots
        self.script.launch(config, min(blocks, x.tiles(config.rows, config.columns)), call)
        if partials:
            # A short chunk may have too few tiles to take all of rho . A.
            tokens, columns = earlier[0].shape[2:]
            taken = 64 * ceil_div(tokens, config.rows)
            self.script.precompile(DecayGrad(out.dtype, out.dtype))
            if taken < columns:
                rho, grad_rho = (b.sliced(3, taken, columns - taken) for _, b in (earlier, later))
                self.decay_grad(grad_rho, rho, Ramp(tokens), partials)

    def decay_grad(self, x: Layout, y: Layout, ramp: Ramp, partials: Layout) -> None:
        """Adds the derivative of sum(weighed x * y) by the decay to `partials`; x may be parts."""
        parts, (batch, heads, rows, columns) = x.ranked(5), y.shape
        blocks = min(DecayGrad.partials, ceil_div(rows, 8))
        call = params.DECAY_GRAD(
            x=parts,
            y=y,
            partials=partials,
            decay=self.decay,
            ramp=params.RAMP(first=ramp.first, step=ramp.step),
            parts=parts.shape[0],
            heads=heads,
            rows=rows,
            columns=columns,
            blocks=blocks,
        )
        self.script.launch(DecayGrad(x.dtype, y.dtype), batch * heads * blocks, call)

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
