"""The launch of kernels/gdn/layer/sum_partials.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

from dragonrt.ops.params import ANY_FLOATS, any_floats
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

_BLOCK_COLUMNS = 32
_SUMS = [f"sums[{i}]" for i in range(5)]
_SUM = Struct(
    "gdn::sum_partials::Sum",
    partials=View(3),
    total=ANY_FLOATS,
    count=I32,
    columns=I32,
    blocks_across=I32,
    blocks=I32,
)
_CALL = Struct("gdn::sum_partials::Call", **dict.fromkeys(_SUMS, _SUM))


class Sum(NamedTuple):
    """A weight's gradient, which is left to `sum_partials`."""

    partials: Layout  # float32 [count, rows, columns]
    total: Layout  # [rows, columns], or [columns] for one row


@dataclass(frozen=True)
class SumPartials(PdlConfig):
    template = "gdn/layer/sum_partials"
    parameters = (_CALL,)
    shared_bytes = 4 * 8 * _BLOCK_COLUMNS


def sum_partials(script: Script, sums: list[Sum]) -> None:
    """One launch for all. Those with the most partial sums should come first: they take longest."""
    fields, all_blocks = dict.fromkeys(_SUMS), 0
    for field, (partials, total) in zip(_SUMS, sums, strict=False):
        count, rows, columns = partials.shape
        across = ceil_div(columns, _BLOCK_COLUMNS)
        all_blocks += rows * across
        fields[field] = _SUM(
            partials=partials,
            total=any_floats(total.ranked(2)),
            count=count,
            columns=columns,
            blocks_across=across,
            blocks=rows * across,
        )
    script.launch(SumPartials(), all_blocks, _CALL(**fields))
