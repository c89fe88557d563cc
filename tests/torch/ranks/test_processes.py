"""Four processes on gloo, against one call. On a GPU they share the card.

Starting them takes longer than any case, so one test runs all the cases.
"""

import functools
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.utils.checkpoint import checkpoint

from docs import two_ranks
from tests.torch.cases import GDN, LAYER, assert_identical
from tests.torch.ranks.cases import KINDS, Whole

RANKS = 4
SECONDS = {"cpu": 240, "cuda": 600}  # on a GPU, each rank may have to compile


def check(whole, group=None, **keywords):
    group = group or dist.group.WORLD
    found, steps = whole.step(group, group.rank(), **keywords), [None] * group.size()
    dist.all_gather_object(steps, {name: x.cpu() for name, x in found.items()}, group)
    if group.rank() == 0:
        whole.check(steps)


def pieces_and_documents(place):
    for case in KINDS.values():
        check(Whole(case, place, [70, 0, 2, 29]))
        # A sequence crosses two cuts, one ends at a cut, and the last rank has tokens in none.
        check(Whole(case, place, [9, 1, 20, 12], [0, 0, 8, 17, 17, 20, 30, 37]))
        without_decay = Whole(case, place, [0, 33, 40, 1], [0, 5, 74])
        name, value = ("g", 0) if "g" in without_decay.inputs else ("a_log", -40)
        without_decay.inputs[name].fill_(value)
        check(without_decay)


def large_heads_in_bfloat16(place):
    """As models have them, which on 9.0 takes other kernels."""

    def draw(tokens):
        activations, others = GDN.draw(tokens, size=128)
        return activations | {"v": torch.randn(2, tokens, 4, 128)}, others

    check(Whole(GDN._replace(draw=draw), place, [70, 130, 0, 50], dtype=torch.bfloat16))


def smaller_groups(place):
    for members in [1, 3], [0, 2, 3], [2]:
        group = dist.new_group(members)
        whole = Whole(LAYER, place, [7, 2, 11][: len(members)])
        if dist.get_rank() in members:
            check(whole, group)
        else:
            with pytest.raises(TypeError, match=r"group: expected a .* that this rank is in"):
                whole.step(group, 0)


def trainers(place):
    whole = Whole(LAYER, place, [9, 0, 2, 12], [0, 4, 20, 23])
    whole.options["cu_seqlens"] = torch.tensor([0, 4, 20, 23], dtype=torch.int32)

    def two_layers(call):
        """The second is gated by the first, whose output is modified in place."""
        return lambda x, a, b, z, *weights: call(
            x, a, b, call(x, a, b, z, *weights).mul_(2), *weights
        )

    step = functools.partial(whole.step, dist.group.WORLD, dist.get_rank())
    plain = step(two_layers)
    for reentrant in False, True:
        options = {"use_reentrant": reentrant}
        found = step(lambda call: functools.partial(checkpoint, two_layers(call), **options))  # noqa: B023
        assert_identical(found, plain)
    assert_identical(step(lambda call: torch.compile(two_layers(call), backend="eager")), plain)

    inputs = whole.piece(dist.get_rank())
    tracked = LAYER(**inputs, **whole.options, group=dist.group.WORLD)[0]
    with torch.inference_mode():
        offsets = whole.options["cu_seqlens"].to(place)
        assert_identical(LAYER(**inputs, cu_seqlens=offsets, group=dist.group.WORLD)[0], tracked)


def errors_on_every_rank(place):
    rule, layer = (Whole(case, place, [3, 4, 0, 5], [0, 6, 12]) for case in (GDN, LAYER))

    def raises(whole, message, change, odd_ranks=(2,), kind=ValueError):
        arguments = whole.piece(dist.get_rank()) | whole.options
        is_odd = dist.get_rank() in odd_ranks
        with pytest.raises(kind if is_odd else ValueError, match=message):
            whole.case(**arguments | (change(arguments) if is_odd else {}), group=dist.group.WORLD)

    def disagree(whole, message, change):
        raises(whole, f"group: the ranks disagree on {message}", change)

    disagree(
        rule,
        r"v: rank 0 has \w+ float32 \[1,T,4,48\], and rank 2 has \w+ float32 \[1,T,4,32\]",
        lambda x: {"v": x["v"][..., :32]},
    )
    disagree(rule, "scale: rank 0 has None, and rank 2 has 0.5", lambda _: {"scale": 0.5})
    disagree(rule, r"cu_seqlens\[1\]: .* 6, .* 7", lambda _: {"cu_seqlens": [0, 7, 12]})
    disagree(rule, r"cu_seqlens\[3\]: .* no such entry", lambda _: {"cu_seqlens": [0, 6, 12, 12]})
    disagree(rule, "cu_seqlens: rank 0 has 3 offsets, .* None", lambda _: {"cu_seqlens": None})
    disagree(rule, "what requires gradients", lambda x: {"k": x["k"].detach()})
    disagree(layer, "the tensors that they pass", lambda _: {"conv_bias": None})
    disagree(layer, "eps", lambda _: {"eps": 1e-3})
    if place == "cpu":  # on a GPU each would compile kernels
        disagree(rule, "g: .* float16", lambda x: {"g": x["g"].half()})
        disagree(layer, "conv_weight", lambda x: {"conv_weight": x["conv_weight"][:, 1:]})

    state = torch.zeros(1, 4, 32, 48, device=place)
    raises(rule, "initial_state: expected None with a group", lambda _: {"initial_state": state})
    raises(layer, "history: expected None with a group", lambda _: {"history": state})
    raises(rule, "q: expected a tensor, got NoneType", lambda _: {"q": None}, kind=TypeError)
    raises(rule, "k: .* got one on meta", lambda x: {"k": x["k"].to("meta")}, kind=TypeError)
    raises(rule, "head_map: expected", lambda _: {"head_map": "random"})
    raises(layer, "b: expected shape", lambda x: {"b": x["b"][:, 1:]}, odd_ranks=(1, 3))
    everyone = range(RANKS)
    raises(rule, "never fall", lambda _: {"cu_seqlens": [0, 7, 6]}, everyone)
    raises(rule, "by the 12 tokens of all ranks", lambda _: {"cu_seqlens": [0, 13]}, everyone)
    check(rule)  # the group is still in step


def capture_is_refused(place):
    if place == "cuda":
        inputs = Whole(GDN, place, [4] * RANKS).piece(dist.get_rank())
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            inputs["q"].detach().clone()  # an empty graph would warn
            with pytest.raises(ValueError, match="group: expected None during graph capture"):
                GDN(**inputs, group=dist.group.WORLD)


def the_example(place):
    errors = two_ranks.worst_errors(place, tokens=51)
    assert errors["by_heads"] <= 1e-6
    assert errors["by_tokens"] <= 1e-4


def _rank(rank, place, folder):
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / "store"), RANKS), timedelta(0, SECONDS[place])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    pieces_and_documents(place)
    large_heads_in_bfloat16(place)
    smaller_groups(place)
    trainers(place)
    errors_on_every_rank(place)
    capture_is_refused(place)
    the_example(place)
    dist.barrier()
    dist.destroy_process_group()


def test_four_ranks(place, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = torch.multiprocessing.spawn(_rank, (place, tmp_path), RANKS, join=False)
    deadline = time.monotonic() + SECONDS[place]
    try:
        while not ranks.join(timeout=1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in ranks.processes:
            process.kill()
