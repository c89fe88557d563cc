"""`dragonrt bench layer`: `DeltaLayer`, forward and backward, on one sequence and packed."""

from collections.abc import Sequence
from functools import partial

from dragonrt.bench import gdn
from dragonrt.bench.machine import Machine
from dragonrt.bench.measure import measure_cases
from dragonrt.bench.workload import Case, Results, Suite, Variant, Workload
from dragonrt.inputs.gdn import HEADS, random_offsets
from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, gradient_limit, output_limit
from dragonrt.reference.gdn_layer import Gradients
from dragonrt.runtime.dtypes import BFLOAT16

DEFAULT_LENGTHS = (1024, 8192)
GEOMETRY = Geometry()
_DOCUMENTS = 20


def suite(machine: Machine, lengths: Sequence[int] = DEFAULT_LENGTHS) -> Suite:
    lengths = gdn.checked_lengths(lengths)
    cases = [
        _case(machine, method, tokens, packed)
        for method in ("forward", "backward")
        for packed in (False, True)
        for tokens in lengths
    ]
    needed = cases[lengths.index(max(lengths))].needed_bytes
    return Suite(partial(measure_cases, machine, cases), needed, {"lengths": lengths})


def moved_bytes(method: str, tokens: int) -> int:
    """The inputs and the results, without what passes between the layer's stages."""
    values = GEOMETRY.value_heads * GEOMETRY.value_size
    inputs = GEOMETRY.channels + 2 * GEOMETRY.value_heads + values
    return 2 * tokens * (inputs * (1 if method == "forward" else 2) + values)


def _case(machine: Machine, method: str, tokens: int, packed: bool) -> Case:
    moved = moved_bytes(method, tokens)
    operations = gdn.OPERATIONS + (0 if method == "forward" else gdn.BACKWARD_OPERATIONS)
    offsets = random_offsets(tokens, _DOCUMENTS) if packed else None
    return Case(
        operation=f"DeltaLayer.{method}",
        name=f"{tokens} packed in {len(offsets) - 1}" if offsets else f"1x{tokens}",
        shape={"batch": 1, "tokens": tokens, **HEADS, "dtype": "bfloat16"},
        tokens=tokens,
        moved_bytes=moved,
        operations=tokens * operations,
        variant_names=[method],
        make=partial(_workload, machine, method, tokens, offsets),
        needed_bytes=24 * moved,  # most of it for the float64 reference
    )


def _workload(machine: Machine, method: str, tokens: int, offsets: list[int] | None) -> Workload:
    count, seed = machine.input_sets(moved_bytes(method, tokens)), machine.settings.seed
    sets = [
        LayerInputs.random(
            machine.xp, GEOMETRY, 1, tokens, BFLOAT16, seed=seed + i
        ).as_in_training()
        for i in range(count)
    ]
    given = offsets and machine.xp.asarray(offsets)
    if method == "forward":

        def forward(i: int) -> Results:
            return {"output": sets[i % count].forward(cu_seqlens=given, return_state=False).output}

        variant = Variant(method, forward, output_limit(BFLOAT16), machine.float_unit)
        return Workload(
            [variant], lambda: sets[0].expected(cu_seqlens=offsets)._asdict(), input_sets=count
        )

    def backward(i: int) -> Results:
        found = sets[i % count].backward(cu_seqlens=given)
        return {name: x for name, x in found._asdict().items() if x is not None}

    limits = {name: gradient_limit(name, BFLOAT16) for name in Gradients._fields}
    variant = Variant(method, backward, limits, machine.float_unit)
    return Workload(
        [variant],
        lambda: sets[0].expected_terms(cu_seqlens=offsets).summed()._asdict(),
        input_sets=count,
    )
