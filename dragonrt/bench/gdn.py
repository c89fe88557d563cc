"""`dragonrt bench gdn`: `gdn_recurrence` on each algorithm, then bfloat16 forward and backward."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dragonrt.bench.machine import Gpu, Machine, Unit
from dragonrt.bench.measure import measure_cases
from dragonrt.bench.workload import Case, Results, Suite, Variant, Workload
from dragonrt.inputs.gdn import HEAD_SIZE, HEADS, KEY_HEADS, VALUE_HEADS, Generator
from dragonrt.inputs.gdn_backward import BackwardInputs, gradient_limits
from dragonrt.ops.gdn import choose
from dragonrt.ops.gdn.delta_rule import gated_delta_rule
from dragonrt.ops.gdn.recurrence import gdn_recurrence
from dragonrt.reference import gdn as reference
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32

DEFAULT_LENGTHS = (1024, 4096, 8192)

_VALUES = VALUE_HEADS * HEAD_SIZE
_INPUTS = 2 * KEY_HEADS * HEAD_SIZE + _VALUES
_STATE_BYTES = 4 * _VALUES * HEAD_SIZE
OPERATIONS = 6 * _VALUES * HEAD_SIZE  # a token: read by k, update, read by q
BACKWARD_OPERATIONS = 16 * _VALUES * HEAD_SIZE  # the state again, its gradient, then dq and dk
_FORMS = {"token_loop": reference.token_loop, "chunk_form": reference.chunk_form}


def suite(machine: Machine, lengths: Sequence[int] = DEFAULT_LENGTHS) -> Suite:
    lengths = checked_lengths(lengths)
    cases = [recurrence_case(machine, tokens) for tokens in lengths]
    decays = (True, False) if isinstance(machine, Gpu) else (True,)
    cases += [delta_rule_case(machine, 1, tokens, decay) for decay in decays for tokens in lengths]
    cases += [backward_case(machine, tokens) for tokens in lengths]
    # Beside a case's own arrays: its float64 result, the baseline's, and the temporaries.
    needed = 3 * recurrence_bytes(max(lengths)) + (1 << 29)
    if isinstance(machine, Gpu):
        needed += machine.settings.iters * _STATE_BYTES
    return Suite(partial(measure_cases, machine, cases), needed, {"lengths": lengths})


def checked_lengths(lengths: Sequence[int]) -> list[int]:
    if not len(lengths) or not all(isinstance(t, int | np.integer) and t > 0 for t in lengths):
        raise ValueError(f"lengths: expected positive token counts, got {list(lengths)}")
    return [int(tokens) for tokens in dict.fromkeys(lengths)]


def recurrence_bytes(tokens: int) -> int:
    """h, z, y and y16."""
    return tokens * (4 * _INPUTS + (4 + 4 + 2) * _VALUES)


def delta_rule_bytes(batch: int, tokens: int) -> int:
    """Every input and output, with bfloat16 activations."""
    return batch * (tokens * (2 * (_INPUTS + _VALUES) + 8 * VALUE_HEADS) + 2 * _STATE_BYTES)


def recurrence_case(machine: Machine, tokens: int) -> Case:
    on_gpu = isinstance(machine, Gpu)
    return Case(
        operation="gdn_recurrence",
        name=f"T={tokens}",
        shape={"tokens": tokens, **HEADS, "dtype": "float32"},
        tokens=tokens,
        moved_bytes=recurrence_bytes(tokens),
        operations=tokens * OPERATIONS,
        variant_names=choose.ALGORITHMS if on_gpu else list(_FORMS),
        make=partial(_recurrence_on_gpu if on_gpu else _recurrence_on_cpu, machine, tokens),  # type: ignore[arg-type]
    )


def delta_rule_case(machine: Machine, batch: int, tokens: int, decay: bool) -> Case:
    moved = delta_rule_bytes(batch, tokens)
    sets = machine.input_sets(moved)
    return Case(
        operation="gated_delta_rule",
        name=f"{batch}x{tokens}" + ("" if decay else ", no decay"),
        shape={"batch": batch, "tokens": tokens, **HEADS, "dtype": "bfloat16"},
        tokens=batch * tokens,
        moved_bytes=moved,
        operations=batch * tokens * OPERATIONS,
        variant_names=["forward"],
        make=partial(_delta_rule, machine, batch, tokens, decay, sets),
    )


def backward_case(machine: Machine, tokens: int) -> Case:
    moved = 2 * delta_rule_bytes(1, tokens) - 2 * tokens * _VALUES - _STATE_BYTES
    sets = machine.input_sets(moved)
    return Case(
        operation="gated_delta_rule_backward",
        name=f"1x{tokens}",
        shape={"batch": 1, "tokens": tokens, **HEADS, "dtype": "bfloat16"},
        tokens=tokens,
        moved_bytes=moved,
        operations=tokens * BACKWARD_OPERATIONS,
        variant_names=["backward"],
        make=partial(_backward, machine, tokens, sets),
        needed_bytes=(sets + 6) * moved,  # with the float64 gradients and the checkpoints
    )


def _recurrence_on_gpu(gpu: Gpu, tokens: int) -> Workload:
    xp, count = gpu.xp, gpu.input_sets(recurrence_bytes(tokens))
    generator = Generator(xp, gpu.settings.seed)
    sets = [generator.recurrence(tokens) for _ in range(count)]
    outputs = [(xp.empty(x.z.shape, np.float32), xp.empty(x.z.shape, np.float16)) for x in sets]
    # A state for each call of a sample, so that resetting them stays outside the timing.
    states = xp.empty((gpu.settings.iters, *sets[0].state.shape), np.float32)

    def reset() -> None:
        outputs[0][0].fill(np.nan)
        states[...] = sets[0].state

    def variant(algorithm: str) -> Variant:
        precision = "fast" if algorithm == "chunk_mma" else "highest"

        def call(i: int) -> Results:
            y, y16 = outputs[i % count]
            arrays = states[i], *sets[i % count][1:]
            gdn_recurrence(*arrays, precision=precision, algorithm=algorithm, out=y, out16=y16)
            return {"y": y, "state": arrays[0]}

        arch = gpu.device.arch
        obstacle = choose.obstacle(algorithm, arch, FLOAT32, precision)
        limit = error_limit(FLOAT32, precision)
        return Variant(
            algorithm,
            call,
            limit,
            Unit.TENSOR_16 if algorithm == "chunk_mma" else Unit.FLOAT32,
            obstacle,
        )

    return Workload([variant(name) for name in choose.ALGORITHMS], sets[0].expected, reset, count)


def _recurrence_on_cpu(cpu: Machine, tokens: int) -> Workload:
    inputs = Generator(np, cpu.settings.seed).recurrence(tokens)

    def call(form: reference.Form, _: int) -> Results:
        y, state = reference.gdn_recurrence(*inputs, form=form, dtype=np.float32)
        return {"y": y, "state": state}

    limit = error_limit(FLOAT32)
    variants = [Variant(name, partial(call, form), limit) for name, form in _FORMS.items()]
    return Workload(variants, inputs.expected)


def _delta_rule(machine: Machine, batch: int, tokens: int, decay: bool, count: int) -> Workload:
    xp, generator = machine.xp, Generator(machine.xp, machine.settings.seed)
    sets = [generator.delta_rule(batch, tokens, BFLOAT16, decay) for _ in range(count)]
    outputs = [(xp.full_like(x.v, np.nan), xp.full_like(x.state, np.nan)) for x in sets]

    def call(i: int) -> Results:
        x, (out, state) = sets[i % count], outputs[i % count]
        gated_delta_rule(*x[:5], initial_state=x.state, out=out, state_out=state)
        return {"output": out, "state": state}

    forward = Variant("forward", call, error_limit(BFLOAT16), machine.float_unit)
    return Workload([forward], sets[0].expected, input_sets=count)


def _backward(machine: Machine, tokens: int, count: int) -> Workload:
    generator = Generator(machine.xp, machine.settings.seed)
    sets = [BackwardInputs.random(generator, 1, tokens, BFLOAT16) for _ in range(count)]

    def call(i: int) -> Results:
        return sets[i % count].call()._asdict()

    backward = Variant("backward", call, gradient_limits(BFLOAT16), machine.float_unit)
    return Workload([backward], lambda: sets[0].expected()._asdict(), input_sets=count)
