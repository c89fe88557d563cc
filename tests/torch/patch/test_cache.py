"""Prefill, decoding, and what generation does to a cache."""

import copy
import functools

import pytest
import torch
from transformers import DynamicCache, StaticCache

from dragonrt.torch import patch_transformers
from tests.torch.cases import Calls, assert_identical, error
from tests.torch.patch.models import (
    CACHE,
    VERSION,
    assert_agree,
    each_model,
    logits_of,
    names_of,
    new_model,
    own_model,
    packing,
    prompt,
    small_model,
    with_gradients,
)

needs_rollback = pytest.mark.skipif(
    VERSION < (5, 25), reason="transformers rolls a recurrent state back from 5.25 on"
)


def continued(model, cache, tokens, **keywords):
    return logits_of(model, tokens, **{CACHE: cache}, use_cache=True, **keywords)


def in_pieces(model, tokens, lengths):
    cache = DynamicCache(config=model.config)
    return torch.cat([continued(model, cache, x) for x in tokens.split(lengths, 1)], 1), cache


def generate(model, tokens, **options):
    results = {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(tokens, max_new_tokens=6, do_sample=False, **results, **options)


def assert_same_text(found, expected):
    assert_identical(found.sequences, expected.sequences)
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 2e-5


@each_model
def test_generation_after_left_padding(place, name):
    model, tokens = small_model(name, place), prompt(place, 21)
    mask = torch.ones_like(tokens)
    mask[1, :4] = 0
    expected = generate(model, tokens, attention_mask=mask)
    with patch_transformers(), Calls() as calls:
        found = generate(model, tokens, attention_mask=mask)
    assert names_of(calls.ours()) == 2 * ["delta_layer"] + 10 * ["delta_layer_cached_step"]
    assert_same_text(found, expected)


@each_model
@pytest.mark.parametrize("first", [1, 9])
def test_continuation(place, name, first):
    lengths = [first, 1, 2, 66, 1]
    model, tokens = small_model(name, place), prompt(place, sum(lengths))
    expected = logits_of(model, tokens)
    with patch_transformers(), torch.inference_mode():
        found, cache = in_pieces(model, tokens, lengths)
    assert error(found, expected) < 2e-5
    assert cache.get_seq_length() == sum(lengths)


@torch.no_grad()
def test_continuation_in_bfloat16(every_path):
    exact, model = (small_model("qwen3_5", every_path, x) for x in (torch.float32, torch.bfloat16))
    tokens = prompt(every_path, 13)
    expected, unpatched = logits_of(exact, tokens), logits_of(model, tokens)
    with patch_transformers():
        found, _ = in_pieces(model, tokens, [9, 1, 2, 1])
    assert error(found[:, 9:], expected[:, 9:]) < 1.5 * error(unpatched[:, 9:], expected[:, 9:])


@pytest.mark.parametrize("taps", [1, 2, 7])
@torch.no_grad()
def test_other_convolutions(taps):
    model, tokens = new_model(linear_conv_kernel_dim=taps), prompt("cpu", 15)
    expected = logits_of(model, tokens)
    with patch_transformers():
        assert error(in_pieces(model, tokens, [3, 1, 2, 8, 1])[0], expected) < 2e-5


def test_gradients_pass_through_a_cache(place):
    model, tokens = small_model("qwen3_5", place), prompt(place, 20)
    expected = with_gradients(model, logits_of(model, tokens))
    with patch_transformers():
        found = with_gradients(model, in_pieces(model, tokens, [9, 1, 2, 8])[0])
    assert_agree(found, expected)


@torch.no_grad()
def test_the_unpatched_model_continues_a_patched_ones_cache_and_back(place):
    model, tokens = small_model("qwen3_5", place), prompt(place, 14)
    with patch_transformers():
        _, cache = in_pieces(model, tokens[:, :10], [9, 1])
    found = [continued(model, cache, x) for x in tokens[:, 10:13].split([1, 2], 1)]
    with patch_transformers():
        found.append(continued(model, cache, tokens[:, 13:]))
    assert error(torch.cat(found, 1), logits_of(model, tokens)[:, 10:]) < 2e-5


@torch.no_grad()
def test_packed_rows_continue_a_cache_and_leave_their_last_documents(place):
    model, tokens = own_model(place=place), prompt(place, 21)
    torch.nn.init.zeros_(model.model.layers[1].self_attn.o_proj.weight)  # it ignores seq_idx
    with patch_transformers():
        _, cache = in_pieces(model, tokens[:, :9], [9])
        indices = packing([[4, 5, 2], [11]], place, "seq_idx")
        found = continued(model, cache, tokens[:, 9:20], **indices)
        last = continued(model, cache, tokens[:, 20:])
    whole = logits_of(model, tokens)
    assert error(found[0, :4], whole[0, 9:13]) < 2e-5
    assert error(last[0, 0], logits_of(model, tokens[:1, 18:])[0, -1]) < 2e-5
    assert error(torch.cat([found[1], last[1]]), whole[1, 9:]) < 2e-5
    assert cache.get_seq_length() == 21


@pytest.mark.skipif(VERSION < (5, 25), reason="before 5.25 this layer is told of no documents")
@torch.no_grad()
def test_an_ngram_layer_continues_a_cache_likewise():
    model, tokens = own_model("qwen4_exp"), prompt("cpu", 21, 1)
    torch.nn.init.zeros_(model.model.layers[1].self_attn.o_proj.weight)
    with patch_transformers():
        _, cache = in_pieces(model, tokens[:, :9], [9])
        found = continued(model, cache, tokens[:, 9:20], **packing([[4, 6, 1]], "cpu", "seq_idx"))
        last = continued(model, cache, tokens[:, 20:])
    assert error(found[:, :4], logits_of(model, tokens)[:, 9:13]) < 2e-5
    assert error(last, logits_of(model, tokens[:, 19:])[:, -1:]) < 2e-5


@torch.no_grad()
def test_a_cached_token_adds_one_operator_to_the_projections(place):
    model = small_model("qwen3_5", place, torch.bfloat16)
    layer, cache = model.model.layers[0].linear_attn, DynamicCache(config=model.config)
    prefix, token = (torch.randn(2, n, 32, device=place, dtype=torch.bfloat16) for n in (9, 1))
    with patch_transformers():
        layer(prefix, cache)
        state = cache.layers[0].recurrent_states[0]
        with Calls() as calls:
            layer(token, cache)
    launches = names_of(call for call in calls.seen if not call[0].is_view)
    counter = ["add_.Tensor"] if VERSION >= (5, 25) else []  # the cache's own count of tokens
    expected = [*4 * ["mm"], "delta_layer_cached_step", *counter, "mm"]
    assert [name for name in launches if name != "_unsafe_view"] == expected
    assert cache.layers[0].recurrent_states[0] is state


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["beams", "static cache"],
)
def test_other_ways_to_generate(place, options):
    model, tokens = small_model("qwen3_5", place), prompt(place, 21)
    expected = generate(model, tokens, **options)
    with patch_transformers():
        assert_same_text(generate(model, tokens, **options), expected)


@torch.no_grad()
def test_compiled_decoding_on_a_static_cache(place):
    model, tokens = small_model("qwen3_5", place), prompt(place, 13)
    cache, expected = StaticCache(model.config, max_cache_len=16), logits_of(model, tokens)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with patch_transformers():
        continued(model, cache, tokens[:, :9])
        for t in range(9, 13):
            with torch.compiler.set_stance("default" if t == 9 else "fail_on_recompile"):
                positions = torch.full((2, 1), t, device=place)
                found = continued(
                    compiled, cache, tokens[:, t, None].clone(), position_ids=positions
                )
            assert error(found[:, 0], expected[:, t]) < 2e-5


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_replays_a_cached_token(cuda):
    model = small_model("qwen3_5", cuda, torch.bfloat16)
    layer, cache = model.model.layers[0].linear_attn, DynamicCache(config=model.config)
    prefix, token = (torch.randn(2, n, 32, device=cuda, dtype=torch.bfloat16) for n in (9, 1))
    graph = torch.cuda.CUDAGraph()
    with patch_transformers():
        layer(prefix, cache)
        layer(token, cache)
        other = copy.deepcopy(cache)
        with torch.cuda.graph(graph):
            found = layer(token, cache)
        for _ in range(3):
            token.normal_()
            graph.replay()
            assert error(found, layer(token, other)) < 1e-3


@torch.no_grad()
def test_a_cache_that_records_its_past(place):
    model, tokens = small_model("qwen3_5", place), prompt(place, 12)
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording()
    with patch_transformers():
        found = [continued(model, cache, x) for x in tokens.split([2, 1, 8, 1], 1)]
        with pytest.raises(ValueError, match="takes no packed documents"):
            continued(model, cache, tokens, **packing([[5, 7], [12]], place, "seq_idx"))
    assert error(torch.cat(found, 1), logits_of(model, tokens)) < 2e-5


@needs_rollback
@pytest.mark.parametrize("kept", range(5))
@pytest.mark.parametrize("before", [0, 1, 9], ids=lambda count: f"{count} beside the drafts")
@torch.no_grad()
def test_rejected_drafts(place, kept, before):
    model, tokens = small_model("qwen3_5", place), prompt(place, 2 + before + 5)
    with patch_transformers():
        _, cache = in_pieces(model, tokens[:, :2], [2])
        cache.activate_past_recording(recurrent_states_to_keep=4)
        drafted = continued(model, cache, tokens[:, 2:-1])
        cache.crop(kept - 4)
        found = continued(model, cache, tokens[:, -1:])
    accepted = torch.cat([tokens[:, : 2 + before + kept], tokens[:, -1:]], 1)
    assert error(drafted, logits_of(model, tokens)[:, 2:-1]) < 2e-5
    assert error(found, logits_of(model, accepted)[:, -1:]) < 2e-5
    assert cache.get_seq_length() == accepted.shape[1]


@needs_rollback
@each_model
@pytest.mark.parametrize("drafts", ["looked up", "of an assistant"])
def test_assisted_generation(name, drafts):
    if (name, VERSION) == ("qwen4_exp", (5, 25)):
        pytest.skip("transformers 5.25 cannot crop this model's cache, patched or not")
    model, tokens = small_model(name), torch.arange(63)[None]
    assistant = own_model()
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    assisted = {
        "looked up": functools.partial(generate, prompt_lookup_num_tokens=3),
        "of an assistant": functools.partial(generate, assistant_model=assistant),
    }
    expected = generate(model, tokens)
    with patch_transformers():
        assert_same_text(assisted[drafts](model, tokens), expected)
