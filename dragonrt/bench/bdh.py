"""`dragonrt bench bdh`: `BDHLayer` in training, forward and backward, and in decoding."""

from functools import partial

from dragonrt.bench.machine import Gpu, Machine, Unit
from dragonrt.bench.measure import measure_cases
from dragonrt.bench.workload import Case, Results, Suite, Variant, Workload
from dragonrt.inputs.bdh import BDHInputs, Sizes, gradient_limit, output_limit
from dragonrt.reference.bdh import Gradients
from dragonrt.runtime.dtypes import BFLOAT16

_TOKENS = 512
_TRAINING = {"dropout": 0.1, "seed": 1}
_POSITION = 1000


def suite(machine: Machine) -> Suite:
    sizes, batch = (Sizes(), 8) if isinstance(machine, Gpu) else (Sizes(neurons=1024), 1)
    cases = [_training(machine, sizes, batch, method) for method in ("forward", "backward")]
    cases += [_decoding(machine, sizes, rows) for rows in (1, 8)]
    return Suite(partial(measure_cases, machine, cases), 0)


def token_bytes(sizes: Sizes, batch: int) -> int:
    """The weights are read, and the state is read and written."""
    return sizes.weights * (3 * BFLOAT16.itemsize + 2 * 4 * batch)


def _shape(sizes: Sizes, batch: int, tokens: int) -> dict[str, int | str]:
    return {"batch": batch, "tokens": tokens, **sizes._asdict(), "dtype": "bfloat16"}


def _training(machine: Machine, sizes: Sizes, batch: int, method: str) -> Case:
    rows, passes = batch * _TOKENS, 1 if method == "forward" else 3
    neurons = rows * sizes.heads * sizes.neurons

    def workload() -> Workload:
        x = BDHInputs.random(
            machine.xp, sizes, batch, _TOKENS, BFLOAT16, seed=machine.settings.seed
        )

        def forward(_: int) -> Results:
            return {"output": x.forward(**_TRAINING, return_state=False).output}

        def backward(_: int) -> Results:
            return dict(zip(Gradients._fields[:4], x.backward(**_TRAINING), strict=False))

        if method == "forward":
            variant = Variant(method, forward, output_limit(BFLOAT16), machine.float_unit)
            return Workload([variant], lambda: x.expected(**_TRAINING)._asdict())
        variant = Variant(method, backward, gradient_limit(BFLOAT16), machine.float_unit)
        return Workload([variant], lambda: x.expected_gradients(**_TRAINING)._asdict())

    return Case(
        operation=f"BDHLayer.{method}",
        name=f"{batch}x{_TOKENS}, dropout",
        shape=_shape(sizes, batch, _TOKENS),
        tokens=rows,
        moved_bytes=min(passes, 2) * 2 * (3 * sizes.weights + 2 * rows * sizes.width),
        operations=passes * neurons * (6 * sizes.width + _TOKENS),
        variant_names=[method],
        make=workload,
        needed_bytes=16 * 8 * neurons,  # most of it for the float64 reference
    )


def _decoding(machine: Machine, sizes: Sizes, batch: int) -> Case:
    moved = token_bytes(sizes, batch)

    def workload() -> Workload:
        count, seed = machine.input_sets(moved), machine.settings.seed
        sets = [
            BDHInputs.random(machine.xp, sizes, batch, 1, BFLOAT16, True, seed + i)
            for i in range(count)
        ]
        first = sets[0]._replace(rho=sets[0].rho.copy())

        def step(i: int) -> Results:
            x = sets[i % count]
            return x.forward(position=_POSITION, rho_out=x.rho)._asdict()

        def reset() -> None:
            sets[0].rho[...] = first.rho

        variant = Variant("in place", step, output_limit(BFLOAT16), Unit.FLOAT32)
        return Workload([variant], lambda: first.expected(_POSITION)._asdict(), reset, count)

    return Case(
        operation="BDHLayer.forward, one token",
        name=f"B={batch}",
        shape=_shape(sizes, batch, 1),
        tokens=batch,
        moved_bytes=moved,
        operations=10 * batch * sizes.weights,
        variant_names=["in place"],
        make=workload,
        needed_bytes=12 * moved,
    )
