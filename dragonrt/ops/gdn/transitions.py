"""The matrix products that join the pieces of a sequence which several ranks share.

They are the package's own, so that no setting of another library can round them.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from dragonrt.ops.matmul.batched import Products, Setting
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import NoOptions, Result
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class ChainArguments(NamedTuple):
    transitions: Layout  # [pieces,N,Hv,K,K+V]: each piece's A, and beside it B


class ChainOptions(NamedTuple):
    reverse: bool  # from the last piece to the first


class _Chain(Operation[ChainArguments, ChainOptions]):
    """Turns each B into the state after its piece, from zeros before the first, in float32."""

    arguments, options = ChainArguments, ChainOptions
    results = ()
    updates = ("transitions",)

    def shapes(self, x: ChainArguments, options: ChainOptions) -> Sequence[Result | None]:
        return ()

    def check(self, x: ChainArguments, options: ChainOptions) -> None:
        checks.state_dtype(x.transitions)
        rows, columns = checks.rank(x.transitions, "pieces,N,Hv,K,K+V")[3:]
        if columns <= rows:
            raise ValueError(f"transitions: expected more than K = {rows} columns, got {columns}")

    def launches(self, script: Script, x: ChainArguments, options: ChainOptions) -> None:
        products = Products(script, Setting.of(FLOAT32, "highest")._replace(tensor_cores=False))
        (count, *shape), (step, *strides) = x.transitions.shape, x.transitions.strides
        pieces = [x.transitions.view(tuple(shape), tuple(strides), i * step) for i in range(count)]
        size = shape[2]
        for before, piece in pairwise(pieces[::-1] if options.reverse else pieces):
            state, next_state = (y.sliced(3, size, shape[3] - size) for y in (before, piece))
            products.multiply(piece.sliced(3, 0, size), state.transposed(), next_state, add=True)

    def on_host(self, x: Any, options: ChainOptions) -> Sequence[Array]:
        size = x.transitions.shape[3]
        for before, piece in pairwise(x.transitions[::-1] if options.reverse else x.transitions):
            piece[..., size:] += piece[..., :size] @ before[..., size:]
        return ()


class SumArguments(NamedTuple):
    left: Layout  # [B,T,Hv,K]
    right: Layout  # [B,T,Hv,V]
    out: Layout


class _OuterSum(Operation[SumArguments, NoOptions]):
    """The sum over the tokens of left (x) right, in float32."""

    arguments, options = SumArguments, NoOptions
    results = ("out",)

    def shapes(self, x: SumArguments, options: NoOptions) -> Sequence[Result | None]:
        batch, _, heads, rows = checks.rank(x.left, "B,T,Hv,K")
        shape = batch, heads, rows, checks.rank(x.right, "B,T,Hv,V")[3]
        return [Result("B,Hv,K,V", shape, working_type(x.left))]

    def check(self, x: SumArguments, options: NoOptions) -> None:
        checks.floating(x.left)
        checks.dtype(x.right, x.left.dtype)
        checks.shape(x.right, "B,T,Hv,V", (*x.left.shape[:3], x.right.shape[3]))

    def launches(self, script: Script, x: SumArguments, options: NoOptions) -> None:
        left, right = (y.permuted(0, 2, 3, 1) for y in (x.left, x.right))
        Products(script, Setting.of(left.dtype, "highest")).long_product(left, right, x.out)

    def on_host(self, x: Any, options: NoOptions) -> Sequence[Array]:
        left, right = (y.astype(working_type(x.left)) for y in (x.left, x.right))
        return [left.transpose(0, 2, 3, 1) @ right.transpose(0, 2, 1, 3)]


CHAIN, OUTER_SUM = _Chain(), _OuterSum()
