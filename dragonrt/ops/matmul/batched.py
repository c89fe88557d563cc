"""Matrix products for each head of each batch row. Every array is [B,H,rows,columns]."""

import dataclasses
from typing import Any, NamedTuple

from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.choose import Operands
from dragonrt.ops.matmul.configs import Access, Loaded, Tiled, Types
from dragonrt.ops.matmul.params import ADD, BLEND, STORE
from dragonrt.ops.matmul.product import product, split_count, split_product, streamed_product
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import Packed, Struct
from dragonrt.runtime.script import SCRATCH, Script

# The most heads that one accumulator sums under "highest". In the gradient of attention's value,
# the bias of these 4,096 terms is an eighth of the error limit.
_MOST_SUMMED_HEADS = 8
_BLEND_STORE, _BLEND_ADD = BLEND(alpha=1, beta=0), BLEND(alpha=1, beta=1)


class Setting(NamedTuple):
    """How a call's products round."""

    element: DType
    exact: bool  # float32 under "highest"
    operand: DType  # what intermediates are stored as; they would outgrow float16
    limbs: int  # the bfloat16 numbers that an operand becomes, unless tensor cores take it as it is
    longest_sum: int  # tensor cores truncate as they accumulate, by about 3e-9 a term
    tensor_cores: bool = True  # otherwise no operand is rounded, on any card

    @classmethod
    def of(cls, element: DType, precision: str) -> "Setting":
        exact = element == FLOAT32 and precision == "highest"
        operand, limbs = (BFLOAT16, 1) if element == BFLOAT16 else (FLOAT32, 2)
        return cls(element, exact, operand, limbs, 1024 if exact else 65536)


class Products:
    """Each method adds its launches to `script`."""

    def __init__(self, script: Script, setting: Setting, like: "Products | None" = None) -> None:
        """Smaller products take the kernels of those that they are `like`, and compile none."""
        self.script, self.setting = script, setting
        self.kernels: list[Tiled] = []  # of the products so far
        self._like = like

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

    def product(
        self, a: Layout, b: Layout, out: Layout, kind: Struct, epilogue: Packed | None
    ) -> None:
        """`multiply` with any epilogue."""
        x = _over_heads(a, b) if out.shape[1] < a.shape[1] else by_head(a, b)
        config = self._reuse(self._kernel(x, out.dtype, kind), x)
        product(self.script, config, x, out.ranked(5), epilogue)

    def product_with_twin(
        self, a: Layout, b: Layout, out: Layout, twin: Layout, kind: Struct, **fields: Any
    ) -> None:
        """`product` for each head, whose epilogue reads a twin and has these other fields."""
        x, epilogue = by_head(a, b), kind(twin=twin, **fields)
        types = Types(a.dtype, b.dtype, out.dtype, kind)
        if config := choose.streamed_kernel(self.script.target, types, x):
            streamed_product(self.script, config, x, out, twin, epilogue)
        else:
            self.product(a, b, out, kind, epilogue)

    def long_product(
        self,
        a: Layout,
        b: Layout,
        out: Layout,
        kind: Struct = BLEND,
        epilogue: Packed = _BLEND_STORE,
    ) -> None:
        """`product` for a sum that may be too long for one accumulator, or to fill the card."""
        x = _over_heads(a, b) if out.shape[1] < a.shape[1] else by_head(a, b)
        x, inner = x._replace(may_split=True), self.script.nested()
        config = self._kernel(x, out.dtype, kind)
        splits = split_count(config, x, inner.target.sm_count, self.setting.longest_sum)
        split_product(inner, config, x, out.ranked(4), epilogue, splits)
        self.script.include(inner)

    def _kernel(self, x: Operands, output: DType, epilogue: Struct) -> Tiled:
        target, left, right = self.script.target, x.a.dtype, x.b.dtype
        limbs = 1 if left == right != FLOAT32 else self.setting.limbs
        types = Types(left, right, output, epilogue, limbs)
        if target.arch.features["mma"] and self.setting.tensor_cores:
            return choose.tensor_core_kernel(target, types, x)
        return choose.multiply_add_kernel(target, types, x)

    def _reuse(self, own: Tiled, x: Operands) -> Tiled:
        """The kernel that `like` has for this product if that can serve, else `own`."""
        config = self._like.kernels[len(self.kernels)] if self._like else own
        if config is not own and isinstance(config, Loaded):
            # A vector may reach past the last token, which only scratch arrays pad with zeros.
            for access, operand in ((config.left_access, x.a), (config.right_access, x.b)):
                if access == Access.VECTORS != choose.access(operand) and operand.name != SCRATCH:
                    config = own
        self.kernels.append(config)
        return config


def on_same_tiles(kind: type[Tiled], tiled: Tiled) -> Tiled:
    """Another kernel on the same main loop, with the same tiles."""
    return kind(*(getattr(tiled, field.name) for field in dataclasses.fields(tiled)))


def by_head(a: Layout, b: Layout, may_split: bool = False, lower: bool = False) -> Operands:
    """A product for each head: [B,H,1,row,term]."""
    return Operands(a.with_axis(2), b.with_axis(2), may_split, lower)


def _over_heads(a: Layout, b: Layout) -> Operands:
    """The heads as the addends of one product: [B,1,H,row,term]."""
    return Operands(a.with_axis(1), b.with_axis(1))
