"""The layer's norms, as the prologues and the row epilogues of its products."""

import numpy as np
import pytest

from dragonrt.inputs.bdh import Sizes, gradient_limit, output_limit
from dragonrt.ops.bdh import catalog
from dragonrt.ops.bdh.backward import BDH_BACKWARD
from dragonrt.ops.bdh.forward import BDH_FORWARD
from dragonrt.ops.bdh.problem import Options
from dragonrt.runtime.arch import Arch, Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import views
from tests.comparisons import assert_same_bits, more
from tests.ops.bdh.test_layer import DROPOUT, assert_close, backward, forward, inputs, on

# A warp's rows span batch rows, and the last tile is ragged both ways.
SEVERAL_TILES = BFLOAT16, Sizes(300, 2, 34), 3, 43
FLOAT16_ROWS = FLOAT16, Sizes(141, 2, 34), 2, 37
# float32 takes at most 1,024 terms in one sum, however few SMs there are.
SPLIT = FLOAT32, Sizes(140, 2, 1030), 1, 5


@pytest.mark.older_architectures
@pytest.mark.parametrize(
    ("dtype", "sizes", "batch", "tokens"),
    [
        SEVERAL_TILES,
        SPLIT,
        more(*FLOAT16_ROWS),
        more(BFLOAT16, Sizes(40, 1, 2048), 2, 9),  # split to fill the card
        more(FLOAT32, Sizes(512, 1, 1026), 1, 2),  # the widest that a product carries, when split
        more(BFLOAT16, Sizes(520, 2, 10), 2, 11),  # too wide for that
        more(BFLOAT16, Sizes(1100, 2, 10), 2, 11),  # and for a warp's registers
    ],
    ids=str,
)
def test_against_float64(backend, dtype, sizes, batch, tokens):
    x = inputs(batch, tokens, dtype, sizes)
    moved, exact = on(backend, x), x.expected_gradients(**DROPOUT)
    recomputed = backward(backend, x, **DROPOUT)
    from_saved = backend.call(moved.backward_from_saved, **DROPOUT)
    in_place = backend.call(moved.forward, out=moved.x, **DROPOUT)
    assert_close(in_place, x.expected(**DROPOUT), output_limit(dtype))
    assert_close(recomputed, exact, gradient_limit(dtype))
    assert_close(from_saved, exact, gradient_limit(dtype))


@pytest.mark.older_architectures
def test_saved_arrays_beside_a_state(backend):
    x = inputs(states=True)
    found = backend.call(on(backend, x).backward_from_saved, position=5)
    assert_close(found, x.expected_gradients(5), gradient_limit(BFLOAT16))


def test_one_row_stays_a_row_when_its_sum_is_split(backend):
    x = inputs(1, 1, *SPLIT[:2], states=True)
    found = backward(backend, x, position=5)
    assert_close(found, x.expected_gradients(5), gradient_limit(FLOAT32))


def test_saved_arrays_whose_rows_are_not_dense_are_recomputed(backend):
    x = inputs()
    arguments, options = (*on(backend, x)[:4], None, None, None), Options(save=True)
    saved = [backend.numpy(y) for y in BDH_FORWARD.run(arguments, options)[2:]]
    strided = [views.every_second(backend, y) for y in saved]
    found = BDH_BACKWARD.run((*arguments, backend.array(x.grad_output), None, *strided), options)
    assert_same_bits([backend.numpy(y) for y in found[:4]], backward(backend, x)[:4])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [384, 512])
def test_results_do_not_depend_on_which_block_finishes_a_row(gpu, width):
    x = inputs(8, 500, sizes=Sizes(width, 2, 512))
    first = *forward(gpu, x), *backward(gpu, x)[:4]
    assert all(np.isfinite(y.astype(FLOAT32)).all() for y in first)
    for _ in range(10):
        assert_same_bits((*forward(gpu, x), *backward(gpu, x)[:4]), first)


def norm_launches(script):
    return [x.config.name for x in script.launches() if "norm" in x.config.name]


@pytest.mark.parametrize("arch", [61, 80, 90])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("width", [64, 256, 512])
def test_only_a_context_of_several_chunks_has_a_launch(arch, dtype, width):
    def script(batch, tokens, **options):
        return catalog.script(Target(Arch(arch), 132), dtype, batch, tokens, width=width, **options)

    for batch in 1, 32:
        assert not norm_launches(script(batch, 512))
        assert not norm_launches(script(batch, 512, gradients=True))
    one_kernel = (arch, dtype, width) == (90, BFLOAT16, 256)
    assert norm_launches(script(1, 2048)) == ["norm_alone"] * (not one_kernel)
    assert norm_launches(script(1, 2048, gradients=True)) == ["norm_alone"]
    # A forward pass that saves compiles its backward pass's kernels.
    later = script(1, 2048, save=True).precompiled
    assert later
    assert not [x for x in later if "norm" in x.name]


def test_each_norm_of_wider_rows_has_a_launch():
    def count(**options):
        script = catalog.script(Target(Arch(90), 132), BFLOAT16, 8, 512, width=520, **options)
        return len(norm_launches(script))

    assert (count(), count(gradients=True)) == (2, 3)
