"""The low-bit kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.lowbit import forward, gradients, quantize, state, training, words
from dragonrt.ops.lowbit.operands import Scale
from dragonrt.runtime.arch import Target
from dragonrt.runtime.declaration import NoOptions
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, INT8, INT32, DType
from dragonrt.runtime.layout import Layout, Scalar, dense
from dragonrt.runtime.script import Script

_SCALE = Scalar("scale")
_COMPACT = {"b": 8, "h": 4, "t": 128, "e": 256, "d": 256, "l": 128, "_": 1}
_FULL = _COMPACT | {"t": 512, "l": 8192}


def _codes(axes: str, sizes: dict[str, int]) -> Layout:
    return dense(axes, tuple(sizes[letter] for letter in axes), INT8)


def _forward(
    target: Target, product: forward.Product, sizes: dict[str, int], algorithm: str = "auto"
) -> Script:
    """With a prepared weight."""
    a, b = ("bhtl", "hdl") if product.sums_heads else ("bhte", "hle")
    operands = {"a": _codes(a, sizes), "b": _codes(b, sizes).transposed()}
    options = forward.Options(algorithm, prepared=True)
    return product.script(target, options, **operands, a_scale=_SCALE, b_scale=_SCALE)


def _gradient(
    target: Target,
    gradient: gradients.Gradient,
    axes: tuple[str, str],
    sizes: dict[str, int],
    options: gradients.Options,
) -> Script:
    grad = dense("grad", _codes(axes[0], sizes).shape, FLOAT32)
    return gradient.script(target, options, grad=grad, codes=_codes(axes[1], sizes), scale=_SCALE)


def _decoder_gradient(
    target: Target, sizes: dict[str, int], precision: str = "highest", algorithm: str = "auto"
) -> Script:
    options = gradients.Options(precision, algorithm, sizes["h"], prepared=True)
    return _gradient(target, gradients.DECODER_INPUT, ("b_td", "hld"), sizes, options)


def _elementwise(target: Target) -> Iterator[Script]:
    floats, codes = dense("x", (64, 64), FLOAT32), dense("codes", (4096,), INT8)
    strided = dense("x", (64, 64), BFLOAT16).transposed()
    yield quantize.QUANTIZE.script(target, quantize.Options("int8", "mean"), x=floats)
    yield quantize.QUANTIZE.script(target, quantize.Options("int8", "max"), x=strided)
    yield quantize.QUANTIZE.script(
        target, quantize.Options("ternary", "mean"), x=strided, scale=_SCALE
    )
    for block, rho, packed in (
        (32, floats, codes),
        (48, floats.transposed(), codes.view((4096,), (2,))),
    ):
        scales, options = (
            dense("scales", (-(-4096 // block),), FLOAT32),
            state.Options(block, (4096,)),
        )
        yield state.PACK_STATE.script(target, options, rho=rho)
        yield state.UNPACK_STATE.script(target, options, codes=packed, scales=scales)
    yield words.PACK_WORDS.script(target, words.Options(0, None), source=codes)
    packed_words = dense("words", (64, 64), INT32).transposed()
    yield words.UNPACK_WORDS.script(target, words.Options(0, 256), source=packed_words)


def _token_scales(sizes: dict[str, int]) -> Layout:
    return dense("scales", _codes("b_t_", sizes).shape, FLOAT32)


def _token_gradient(
    target: Target, sizes: dict[str, int], dtype: DType = FLOAT32, algorithm: str = "auto"
) -> Script:
    return gradients.LOWRANK_WEIGHT.script(
        target,
        gradients.Options(algorithm=algorithm),
        grad=dense("grad", _codes("bhtl", sizes).shape, dtype),
        codes=_codes("b_te", sizes),
        scale=_token_scales(sizes),
    )


def _per_token(target: Target) -> Iterator[Script]:
    """The kernels that differ where each token has a scale."""
    y, u = dense("y", (1, 4, 16, 8192), FLOAT32), dense("u", (4 * 8192, 256), FLOAT32)
    options = training.Options("ternary", "max", "highest", "float32")
    yield training.DECODER.script(target, options, x=y, weight=u)
    strided = dense("x", (8, 4, 128, 128), BFLOAT16).transposed()
    yield quantize.QUANTIZE.script(target, quantize.Options("int8", "mean", True), x=strided)
    scale = _token_scales(_FULL)
    yield quantize.DEQUANTIZE.script(target, NoOptions(), codes=_codes("bhte", _FULL), scale=scale)
    a, b = _codes("b_te", _FULL), _codes("hle", _FULL).transposed()
    scales: dict[str, Scale] = {"a_scale": scale, "b_scale": _SCALE}
    for algorithm, threshold in (("auto", None), ("dp4a", Scalar("threshold"))):
        yield forward.LOWRANK.script(
            target, forward.Options(algorithm), a=a, b=b, relu_threshold=threshold, **scales
        )
    a, b = (dense(x.name, x.shape, INT32) for x in (a, b))
    yield forward.LOWRANK_WORDS.script(target, forward.Options("raw"), a=a, b=b, **scales)
    yield _token_gradient(target, _FULL)
    yield _token_gradient(target, _COMPACT, BFLOAT16)
    yield _token_gradient(target, _FULL, algorithm="fma")
    if target.arch.features["wgmma"]:
        yield _token_gradient(target, _FULL | {"b": 1, "t": 256, "l": 16384})


def scripts(target: Target) -> Iterator[Script]:
    yield from _elementwise(target)
    scales = {"a_scale": _SCALE, "b_scale": _SCALE}
    for algorithm, dtype in (("auto", INT8), ("raw", INT32)):
        a, b = dense("x", (8, 4, 128, 256), dtype), dense("w", (4, 256, 128), dtype)
        yield forward.LOWRANK.script(target, forward.Options(algorithm), a=a, b=b, **scales)
    yield _forward(target, forward.LOWRANK, _FULL)
    yield _forward(target, forward.LOWRANK, _FULL, "dp4a")
    yield _forward(target, forward.DECODER, _FULL)
    yield _gradient(target, gradients.LOWRANK_INPUT, ("bhtl", "hel"), _FULL, gradients.Options())
    yield _gradient(target, gradients.LOWRANK_WEIGHT, ("bhtl", "bhte"), _FULL, gradients.Options())
    yield _decoder_gradient(target, _COMPACT, "fast")
    if target.arch.features["wgmma"]:
        yield _decoder_gradient(target, _FULL)
    yield _decoder_gradient(target, _FULL, algorithm="fma")
    yield from _per_token(target)


def choices(target: Target) -> dict[str, str]:
    return {
        "lowbit: forward products": _forward(target, forward.LOWRANK, _COMPACT).configs[0].name,
        "lowbit: gradients": _decoder_gradient(target, _COMPACT).configs[0].name,
    }
