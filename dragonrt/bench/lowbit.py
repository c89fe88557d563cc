"""`dragonrt bench lowbit`: both forward products, their four gradients, and the packed state."""

import dataclasses
import math
from collections.abc import Callable
from functools import cache, partial

from dragonrt import lowbit
from dragonrt.bench.machine import Gpu, Machine, Unit
from dragonrt.bench.measure import measure_cases
from dragonrt.bench.workload import Case, Results, Suite, Variant, Workload
from dragonrt.inputs.lowbit import OPERATIONS, SIZES, Layer, Operation
from dragonrt.reference import lowbit as reference
from dragonrt.reference.accuracy import error_limit, gradient_error_limit
from dragonrt.runtime import checks
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array

FORWARD_LIMIT = 2e-7  # the sum is exact, and is rounded three times


def suite(machine: Machine, profile: str = "compact") -> Suite:
    checks.one_of("profile", profile, list(SIZES))
    cases = []
    for name in ["compact", "full"] if profile == "full" else ["compact"]:
        layer = Layer(machine.xp, SIZES[name])
        cases += [_product_case(machine, name, layer, x) for x in OPERATIONS.values()]
    cases.append(_state_case(Layer(machine.xp, SIZES["compact"])))
    # The wide arrays: codes, a gradient, results, and float64 copies of two.
    needed = 40 * math.prod(SIZES[profile].shapes["y"]) + (1 << 28)
    return Suite(partial(measure_cases, machine, cases), needed, {"profile": profile})


def _variant(
    name: str, call: Callable[[], Array], limit: float, unit: Unit, **more: object
) -> Variant:
    return Variant(name, lambda _: {"result": call()}, limit, unit, **more)  # type: ignore[arg-type]


def _product_case(machine: Machine, size: str, layer: Layer, operation: Operation) -> Case:
    sizes = layer.sizes
    # On the suite's waves long sums cancel, and float32 products lose more than on random data.
    float_limit = error_limit(FLOAT32, "fast")

    def dequantised() -> Array:
        return operation.on_floats(
            sizes, layer.floats(operation.left), layer.floats(operation.right)
        )

    variants = [_variant("reference", dequantised, float_limit, Unit.FLOAT32, capturable=False)]
    if not isinstance(machine, Gpu):
        limit = FORWARD_LIMIT if operation.is_forward else gradient_error_limit("highest")
        variants.append(_variant("exact sums", partial(operation.call, layer), limit, Unit.FLOAT32))
    elif operation.is_forward:
        variants += _forward_variants(machine, layer, operation)
    else:
        variants += _gradient_variants(machine, layer, operation)
        variants += _cached_variants(layer, operation, float_limit)
    return Case(
        operation=operation.name,
        name=size,
        shape={**dataclasses.asdict(sizes)},
        tokens=sizes.batch * sizes.tokens,
        moved_bytes=operation.moved_bytes(sizes),
        operations=sizes.operations,
        variant_names=[variant.name for variant in variants],
        make=lambda: Workload(variants, lambda: {"result": operation.expected(layer)}),
    )


def _without_tensor_cores(gpu: Gpu) -> str | None:
    arch = gpu.device.arch
    return None if arch.features["mma"] else f"it needs compute_80, and the architecture is {arch}"


def _forward_variants(gpu: Gpu, layer: Layer, operation: Operation) -> list[Variant]:
    # Made by a variant's first call, which is the checked one and is not timed.
    out = cache(lambda: gpu.xp.empty(layer.sizes.shapes[operation.result], FLOAT32))
    prepared = cache(lambda: layer.prepared(operation.right))
    words = cache(lambda: _packed(layer, operation))

    def raw() -> Array:
        baseline = lowbit.lowrank_dp4a if operation.right == "w" else lowbit.decoder_tail_dp4a
        return baseline(*words(), out=out())

    def tiled(algorithm: str, prepare: bool) -> Array:
        return operation.call(
            layer, prepared() if prepare else None, algorithm=algorithm, out=out()
        )

    variants = [_variant("raw dp4a", raw, FORWARD_LIMIT, Unit.DP4A)]
    for algorithm, unit in (("dp4a", Unit.DP4A), ("mma", Unit.TENSOR_INT8)):
        obstacle = _without_tensor_cores(gpu) if algorithm == "mma" else None
        for prepare in (False, True):
            name, call = algorithm + ", prepared" * prepare, partial(tiled, algorithm, prepare)
            variants.append(_variant(name, call, FORWARD_LIMIT, unit, obstacle=obstacle))
    return variants


def _packed(layer: Layer, operation: Operation) -> tuple[Array, Array, Array, Array]:
    left, right = layer.get(operation.left), layer.get(operation.right)
    weight_words = lowbit.pack_i8x4(right.codes, -2)  # L is a multiple of four: no head is padded
    return lowbit.pack_i8x4(left.codes), weight_words, left.scale, right.scale


def _gradient_variants(gpu: Gpu, layer: Layer, operation: Operation) -> list[Variant]:
    variants = []
    for name, algorithm, precision, unit in (
        ("fma", "fma", "highest", Unit.FLOAT32),
        ("mma", "mma", "highest", Unit.TENSOR_16),
        ("mma, fast", "mma", "fast", Unit.TENSOR_16),
    ):
        call = partial(operation.call, layer, algorithm=algorithm, precision=precision)
        obstacle = _without_tensor_cores(gpu) if algorithm == "mma" else None
        variants.append(
            _variant(name, call, gradient_error_limit(precision), unit, obstacle=obstacle)
        )
    return variants


def _cached_variants(layer: Layer, operation: Operation, limit: float) -> list[Variant]:
    """matmul on a float copy of the codes that was made beforehand."""

    def product(floats: Callable[[str], Array]) -> Array:
        return operation.on_floats(layer.sizes, floats(operation.left), floats(operation.right))

    def transposed(name: str) -> Array:
        plain = layer.floats(name)
        return plain.swapaxes(1, 2).copy().swapaxes(1, 2) if name == "w" else plain

    sources: dict[str, Callable[[str], Array]] = {"cached float": layer.floats}
    if operation.name == "lowrank_grad_input":
        sources["cached transpose"] = transposed
    return [
        _variant(name, partial(product, cache(source)), limit, Unit.FLOAT32, capturable=False)
        for name, source in sources.items()
    ]


def _state_case(layer: Layer) -> Case:
    shape, block = layer.sizes.shapes["rho"], 32

    def expected() -> Results:
        packed = reference.pack_state(layer.get("rho"), block)
        return {"result": reference.unpack_state(*packed, block).reshape(shape)}

    def round_trip() -> Array:
        return lowbit.unpack_state(lowbit.pack_state(layer.get("rho"), block))

    variant = _variant("round trip", round_trip, 0, Unit.FLOAT32)
    return Case(
        operation="pack_state",
        name="x".join(map(str, shape)),
        shape={"block": block},
        tokens=0,
        moved_bytes=2 * (5 * math.prod(shape) + 4 * math.prod(shape) // block),
        operations=math.prod(shape),
        variant_names=[variant.name],
        make=lambda: Workload([variant], expected),
    )
