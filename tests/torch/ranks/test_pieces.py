"""What the ranks compute, with all of them in one process, which the executor can serve too."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import ranks as bench
from dragonrt.inputs.gdn_layer import Geometry
from dragonrt.torch.ranks import states
from tests.comparisons import more
from tests.torch.cases import GDN, LAYER, Calls, assert_identical, each, error
from tests.torch.ranks.cases import BY_TOKEN, KINDS, Whole, joined


def steps_of(whole):
    size = len(whole.cuts) - 1
    repeat = bench.record(lambda group: whole.step(group, group.rank), size)
    return [repeat(rank) for rank in range(size)]


def with_taps(whole, taps):
    weight = whole.inputs["conv_weight"]
    whole.inputs["conv_weight"] = torch.randn(len(weight), taps).to(weight) / 2
    return whole


@settings(max_examples=40)
@given(
    st.sampled_from(list(KINDS)),
    st.lists(st.sampled_from([0, 1, 2, 3, 5]), min_size=1, max_size=5),
    st.none() | st.lists(st.integers(0, 14), max_size=4),
    st.sampled_from([1, 2, 4, 7]),
)
def test_any_cuts_and_offsets_give_one_calls_results(kind, lengths, ends, taps):
    offsets = None if ends is None else [0, *sorted(min(end, sum(lengths)) for end in ends)]
    whole = Whole(KINDS[kind], "cpu", lengths, offsets, torch.float64)
    steps = steps_of(with_taps(whole, taps) if "layer" in kind else whole)
    for name, exact in whole.expected().items():
        torch.testing.assert_close(joined(steps, name), exact, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (GDN, {"scale": 3.0, "normalize_qk": True, "head_map": "cyclic", "state_layout": "vk"}),
        (LAYER, {"gate": "sigmoid", "eps": 0.1, "beta_scale": 2, "lower_bound": -0.1}),
        (LAYER, {"head_map": "cyclic", "return_state": False}),
    ],
)
def test_options(case, options):
    whole = Whole(case, "cpu", [4, 3, 5], **options)
    whole.check(steps_of(whole))


@pytest.mark.parametrize("kind", ["layer", more("rule"), more("layer by channel")])
def test_the_kernels(every_path, kind):
    whole = Whole(KINDS[kind], every_path, [9, 0, 2, 70, 8], [0, 3, 84, 87], torch.bfloat16)
    whole.check(steps_of(whole))


@pytest.mark.more
@pytest.mark.parametrize(
    ("scale", "values", "beta"),
    [(1e-6, 1e3, 1), (64.0, 1e-2, 1e-2)],
    ids=["a tiny scale", "a state's gradient past 65,504"],
)
def test_the_range_of_float16(every_path, scale, values, beta):
    whole = Whole(GDN, every_path, [5, 40, 40], None, torch.float16, scale=scale)
    whole.inputs["v"] *= values
    whole.inputs["beta"] *= beta
    whole.grad_output *= 1e3
    whole.check(steps_of(whole))


@pytest.mark.parametrize("kind", ["layer", "rule"])
def test_autocast_frozen_inputs_and_a_broadcast_gradient(kind):
    whole = Whole(KINDS[kind], "cpu", [4, 3, 5], dtype=torch.bfloat16)
    trained, whole.grad_output = "b" if kind == "layer" else "v", torch.ones_like(whole.grad_output)

    def step(group):
        inputs = {name: x.detach().float() for name, x in whole.piece(group.rank).items()}
        inputs[trained].requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            output = whole.case(**inputs, group=group)[0]
            output.sum().backward()
        assert output.dtype == torch.bfloat16
        return {trained: inputs[trained].grad}

    found = joined(map(bench.record(step, 3), range(3)), trained)
    assert error(found, whole.expected()[trained]) < 1e-2


def test_the_chain_keeps_float32_whatever_pytorch_allows(every_path, request):
    before = torch.get_float32_matmul_precision()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision(before))
    torch.set_float32_matmul_precision("medium")
    torch.manual_seed(0)
    transitions = torch.randn(5, 2, 4, 32, 32 + 48, device=every_path)
    state = transitions[1, ..., 32:].double()
    for transition in transitions[2:4].double():
        state = transition[..., :32] @ state + transition[..., 32:]
    with torch.autocast(every_path, torch.bfloat16):
        assert error(states._chained(transitions, range(1, 4), reverse=False), state) < 5e-7


@each(KINDS)
@pytest.mark.parametrize("spoilt", [0, 1, 2, "tail", "row"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_in_its_sequence(case, spoilt):
    """Each sequence crosses a cut, and the second begins one token before one."""
    offsets = None if spoilt == "row" else [0, 7, 14, 17]
    whole = Whole(case, "cpu", [4, 4, 4, 4, 3], offsets)
    clean, kept = steps_of(whole), torch.ones(whole.grad_output.shape[:2], dtype=torch.bool)
    if spoilt == "row":
        kept[0] = False
    else:
        kept[:, slice(*list(pairwise([*offsets, 19]))[3 if spoilt == "tail" else spoilt])] = False
    by_token = {name: x for name, x in whole.inputs.items() if name in BY_TOKEN}
    for x in *by_token.values(), whole.grad_output:
        x[~kept] = torch.nan
    found = steps_of(whole)
    for name in "output", *by_token:
        assert_identical(joined(found, name)[kept], joined(clean, name)[kept])


def test_ranks_run_the_rule_only_on_what_others_need():
    whole = Whole(GDN, "cpu", [5, 6, 7, 8], [0, 2, 15, 26])
    repeat = bench.record(lambda group: whole.step(group, group.rank), 4)
    for rank, lengths in enumerate([[3, 5], [6, 6, 6, 6], [3, 7, 4], [8, 8]]):
        with Calls() as calls:
            repeat(rank)
        rule = torch.ops.dragonrt.gated_delta_rule.default
        assert [x[0].shape[1] for operator, x in calls.ours() if operator == rule] == lengths


def test_the_operators_pass_opcheck():
    whole = Whole(LAYER, "cpu", [4, 3, 5])
    repeat = bench.record(lambda group: whole.step(group, group.rank), 3)
    with Calls() as calls:
        repeat(2)
    seen = {
        operator.__name__.removesuffix(".default"): (operator, x) for operator, x in calls.ours()
    }
    for name in "delta_layer_rule_inputs", "chain_transitions", "outer_sum":
        operator, arguments = seen[name]
        detached = [x.detach() if torch.is_tensor(x) else x for x in arguments]
        torch.library.opcheck(operator, detached, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("measure", [bench.rule, bench.layer])
def test_the_benchmark_checks_a_middle_ranks_results(measure, monkeypatch):
    monkeypatch.setattr(bench, "GEOMETRY", Geometry(1, 2, 32, 32))
    monkeypatch.setattr(bench, "_microseconds", lambda _, call: call(0)[0].shape[1])
    found = measure(SimpleNamespace(xp=np), 40)
    assert (found.ours, found.reference) == (10, 40)
    assert found.error <= found.error_limit
    monkeypatch.setattr(states._chain, "untracked", lambda *_: None)
    found = measure(SimpleNamespace(xp=np), 16)
    assert found.error > found.error_limit
