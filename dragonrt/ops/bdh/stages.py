"""The layer's products, of which both passes are made.

An array with a row for each head and token is [B,H,T,columns]. The heads come first in memory, so
that a product with a weight can take the tokens of all batch rows as one matrix.
"""

from collections.abc import Sequence

from dragonrt.ops.bdh import kernels, norms
from dragonrt.ops.bdh.norms import Norm
from dragonrt.ops.bdh.problem import Problem
from dragonrt.ops.matmul.batched import Setting
from dragonrt.ops.matmul.params import RowEpilogue
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.runtime.dtypes import FLOAT32, INT32, INT64
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import Packed
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div, round_up

# The few warps of a product are slower with longer rows than a launch that fills the card.
_WIDEST_FUSED_NORM = 512


def flat(x: Layout) -> Layout:
    """From [B,H,T,columns] to [1,H,B*T,columns]."""
    (batch, heads, tokens, columns), (by_row, by_head, by_token, by_column) = x.shape, x.strides
    strides = 0, by_head, by_token if tokens > 1 else by_row, by_column
    return x.view((1, heads, batch * tokens, columns), strides)


class Stages:
    """Each method adds its launches to `script`."""

    def __init__(self, script: Script, problem: Problem) -> None:
        self.script, self.problem, inputs = script, problem, problem.inputs
        is_float32 = inputs.x.dtype == FLOAT32
        setting = Setting.of(problem.operand, "highest" if is_float32 else "fast")
        self.steps = Steps(script, setting)
        # For all that leads to a ReLU. The rounding of limbs would flip it far more often than
        # float32's own does, and each flip changes a gradient by a whole term.
        self.exact_steps = Steps(script, setting._replace(tensor_cores=not is_float32))
        self.x = self._operand(inputs.x).with_axis(1)
        self.encoder = self._operand(inputs.encoder).batched()
        self.encoder_v = self._operand(inputs.encoder_v).batched()
        self.decoder = self._operand(problem.by_head(inputs.decoder)).batched()
        self.fuses_norms = problem.width <= _WIDEST_FUSED_NORM
        self._write_rope_tables()

    def new(self, columns: int, heads: int | None = None) -> Layout:
        problem = self.problem
        shape = heads or problem.heads, problem.batch, problem.tokens, columns
        return self.script.scratch_rows(problem.operand, *shape).permuted(1, 0, 2, 3)

    def for_each_head(self, x: Layout) -> Layout:
        return x.shaped(x.shape[0], self.problem.heads, *x.shape[2:])

    def angles(self, matrices: int, rows: int) -> Packed:
        positions = self._positions.view((matrices, rows), (rows * INT64.itemsize, INT64.itemsize))
        return kernels.ANGLES(positions=positions, frequencies=self._frequencies)

    def norm_epilogue(self, norm: Norm) -> tuple[RowEpilogue, Packed]:
        """The epilogue by which the norm follows a product."""
        kind = norms.row_epilogue(norm.kind)
        return kind, kind(arrivals=self._arrivals, norm=norm.fields)

    def norm_alone(self, norm: Norm) -> None:
        config = kernels.NormAlone(norm.kind)
        self.script.launch(config, ceil_div(norm.rows, config.threads // 32), norm.fields)

    def long_product_and_norm(self, a: Layout, b: Layout, out: Layout, norm: Norm) -> None:
        if self.fuses_norms:
            self.steps.long_product(a, b, out, *self.norm_epilogue(norm))
        else:
            self.steps.long_product(a, b, out)
            self.norm_alone(norm)

    def encode(self, prologue: Sequence[Norm] = ()) -> tuple[Layout, Layout]:
        """X and Q. A prologue is a norm of the context and one of the output."""
        fired, query = self.new(self.problem.neurons), self.new(self.problem.neurons)
        rows, kind, fields = self.for_each_head(flat(self.x)), kernels.ENCODE, {}
        if not self.fuses_norms:
            for norm in prologue:
                self.norm_alone(norm)
        elif prologue:
            context, output = prologue
            kind = norms.encode_with(context.kind, output.kind)
            fields = {"context": context.fields, "output": output.fields}
        epilogue = kind(twin=query, angles=self.angles(1, rows.shape[2]), **fields)
        self.exact_steps.product(rows, self.encoder.transposed(), flat(fired), kind, epilogue)
        return fired, query

    def gate(self, normalized: Layout, fired: Layout, gated: Layout) -> None:
        """Writes Y to `gated`, which may be X."""
        kind = kernels.GATES[self.problem.options.dropout > 0]
        arrays = flat(normalized), self.encoder_v.transposed(), flat(gated), flat(fired)
        self.exact_steps.product_with_twin(*arrays, kind, dropout=self.problem.dropout)

    def update(self, given: Layout | None) -> Layout:
        """Where z lies, as [B,1,T,D] in float32."""
        return (given or self.script.scratch(FLOAT32, *self.problem.inputs.x.shape)).with_axis(1)

    def decode(self, gated: Layout, update: Layout, norm: Norm) -> None:
        self.long_product_and_norm(flat(gated), self.decoder.transposed(), flat(update), norm)

    def _operand(self, x: Layout) -> Layout:
        """A stack of matrices that TMA can load, and that is also one matrix. It may be a copy."""
        (matrices, rows, _), (by_matrix, by_row, _) = x.shape, x.strides
        is_one = min(matrices, rows) <= 1 or by_matrix == rows * by_row
        if x.dtype == self.problem.operand and x.tileable and is_one:
            return x
        copy = self.script.scratch_rows(self.problem.operand, *x.shape)
        self.steps.weigh(x, copy.batched())
        return copy

    def _write_rope_tables(self) -> None:
        problem, config = self.problem, kernels.RopeTables()
        rows, pairs = problem.batch * problem.tokens, round_up(problem.neurons, 4) // 2
        self._positions, self._frequencies = (self.script.scratch(INT64, n) for n in (rows, pairs))
        counters = (
            problem.batch * problem.heads * ceil_div(problem.tokens, RowEpilogue.counted_rows)
        )
        self._arrivals = self.script.scratch(INT32, counters)
        call = kernels.ROPE_TABLES(
            rope=problem.rope,
            positions=self._positions,
            frequencies=self._frequencies,
            arrivals=self._arrivals,
            rows=rows,
            tokens=problem.tokens,
            pairs=pairs,
            counters=counters,
        )
        self.script.launch(config, ceil_div(max(rows, pairs, counters), config.threads), call)
