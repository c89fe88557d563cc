"""`BDHLayer` on tensors, beside plain PyTorch."""

import numpy as np
import pytest
import torch

from bench import plain_bdh
from dragonrt.inputs.bdh import output_limit
from dragonrt.reference.accuracy import gradient_error_limit
from dragonrt.reference.bdh import dropout_mask
from dragonrt.runtime.dtypes import dtype_from_torch
from dragonrt.torch import BDHLayer
from tests.torch.cases import Calls, assert_identical, error, with_gradients


def inputs(place, dtype=torch.float32, tokens=40, width=64, neurons=136, seed=0):
    torch.manual_seed(seed)
    shapes = {"x": (2, tokens, width), "decoder": (2 * neurons, width)}
    shapes |= dict.fromkeys(("encoder", "encoder_v"), (2, width, neurons))
    tensors = {name: torch.randn(x) * (1 if name == "x" else 0.04) for name, x in shapes.items()}
    return {name: x.to(place, dtype).requires_grad_() for name, x in tensors.items()}


def ours(x, encoder, encoder_v, decoder, return_state=False, **options):
    return BDHLayer(encoder, encoder_v, decoder).forward(x, return_state=return_state, **options)


def plain(x, encoder, encoder_v, decoder):
    tables = plain_bdh.rope_tables(x.shape[1], encoder.shape[2], x.device)
    return (plain_bdh.layer(x, encoder, encoder_v, decoder, tables),)


def assert_as_near_as_pytorch(draws):
    """ReLUs flip under rounding, in plain PyTorch too."""

    def joined(function, wide=False):
        each = [
            with_gradients(function, {name: x.double() if wide else x for name, x in given.items()})
            for given in draws
        ]
        return {name: torch.cat([x[name] for x in each]) for name in each[0]}

    dtype = dtype_from_torch(draws[0]["x"].dtype)
    found, theirs, exact = joined(ours), joined(plain), joined(plain, wide=True)
    assert error(found["result 0"], exact["result 0"]) <= output_limit(dtype)
    least = 2 * gradient_error_limit("highest", dtype, "input")
    for name in draws[0]:
        assert error(found[name], exact[name]) <= max(
            1.5 * error(theirs[name], exact[name]), least
        ), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_results_and_gradients(every_path, dtype):
    # So few ReLUs flip at this size that one draw says little of either side.
    assert_as_near_as_pytorch([inputs(every_path, dtype, seed=seed) for seed in range(6)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_at_the_public_models_sizes(cuda, dtype):
    assert_as_near_as_pytorch([inputs(cuda, dtype, 512, 256, 8192, seed) for seed in range(3)])


def test_float64_with_dropout(monkeypatch):
    def dropout(x, probability):
        return x * torch.from_numpy(dropout_mask(np.empty(x.shape), 0.3, 5)) / 0.7

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    given = inputs("cpu", torch.float64)
    found = with_gradients(ours, given, dropout=0.3, seed=5)
    torch.testing.assert_close(found, with_gradients(plain, given))


def test_gradients_pass_through_a_carried_state(every_path):
    def in_pieces(x, **weights):
        first, rho = ours(x[:, :25], **weights, return_state=True)
        second, rho = ours(x[:, 25:26], **weights, rho=rho, position=25, return_state=True)
        return (
            torch.cat(
                [first, second, ours(x[:, 26:], **weights, rho=rho, position=[26, 26])[0]], 1
            ),
        )

    given = inputs(every_path)
    found, expected = (with_gradients(f, given) for f in (in_pieces, plain))
    assert max(error(found[name], x) for name, x in expected.items()) < 2e-4


def test_it_saves_nothing_as_large_as_the_neurons(every_path):
    given, sizes = inputs(every_path, torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.shape) or x, lambda x: x
    ):
        ours(**given, dropout=0.1)
    assert [shape for shape in sizes if 136 in shape] == 2 * [given["encoder"].shape]


def test_saved_intermediates_give_the_gradients_of_recomputed_ones(every_path):
    given = inputs(every_path, torch.bfloat16)
    with Calls() as calls:
        found = with_gradients(ours, given, dropout=0.1)
    _, (backward, arguments) = calls.ours()
    with torch.no_grad():
        again = backward(*arguments[:9], None, None, None, *arguments[12:])
    assert_identical(
        [found[name] for name in ("x", "encoder", "encoder_v", "decoder")], list(again[:4])
    )


def test_the_seed_comes_from_pytorchs_generator(place):
    def draw(**options):
        return ours(**given, dropout=0.5, **options).output

    given = inputs(place)
    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert_identical(draw(), first)
    assert error(second, first) > 0.1
    assert_identical(draw(seed=2**64 - 1), draw(seed=torch.tensor(-1, device=place)))


def test_checkpointing_repeats_the_mask(place):
    def checkpointed(x, **others):  # PyTorch saves the generators of positional arguments only
        return torch.utils.checkpoint.checkpoint(ours, x, **others, use_reentrant=False)

    assert_identical(*(with_gradients(f, inputs(place), dropout=0.5) for f in (checkpointed, ours)))


@pytest.mark.gpu
def test_each_replay_draws_a_new_seed(cuda):
    given, graph = inputs(cuda, torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(**given, dropout=0.5, position=3)
        with torch.cuda.graph(graph):
            output = ours(**given, dropout=0.5, position=3).output
    outputs = [graph.replay() or output.clone() for _ in range(2)]
    assert 0.1 < error(*outputs) < 2


def test_autocast_casts_the_rows(place):
    given = inputs(place)
    with torch.autocast(place, torch.bfloat16):
        found = with_gradients(ours, given)
    assert (found["result 0"].dtype, found["encoder"].dtype) == (torch.bfloat16, torch.float32)
    assert error(found["result 0"], plain(**given)[0]) < 1.2e-2


def test_one_compiled_graph_serves_every_length_and_position(place):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (19, "default"), (7, "fail_on_recompile"):
        given, options = inputs(place, tokens=tokens), {"position": tokens, "return_state": True}
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled, given, **options)
        assert_identical(found, with_gradients(ours, given, **options))


def test_dropout_under_inductor(place):
    torch.compiler.reset()
    compiled, given = torch.compile(ours, fullgraph=True), inputs(place)
    first, second = (with_gradients(compiled, given, dropout=0.5) for _ in range(2))
    assert 0.1 < error(first["decoder"], second["decoder"]) < 2


def test_opcheck(place):
    with Calls() as calls:
        with_gradients(ours, inputs(place, tokens=5), dropout=0.1, return_state=True)
    (forward, arguments), _ = calls.ours()
    torch.library.opcheck(forward, arguments)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"decoder": [1.0]}, TypeError, "decoder: expected a tensor, got list"),
        ({"decoder": torch.ones(3, 64)}, ValueError, "decoder: expected shape"),
        ({"rho": torch.ones(2, 2, 136, 64)}, ValueError, "position: expected beside rho"),
        ({"position": -1}, ValueError, "position: expected an integer from 0"),
        ({"position": torch.ones(2)}, TypeError, "position: expected integers"),
        ({"dropout": 1.0}, ValueError, "dropout: expected a probability"),
    ],
)
def test_bad_input(change, kind, message):
    with pytest.raises(kind, match=message):
        ours(**inputs("cpu") | change)
