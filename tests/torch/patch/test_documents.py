"""Packed documents and padding."""

from types import SimpleNamespace

import pytest
import torch
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

from docs import packed_finetuning
from dragonrt.torch import patch_transformers
from dragonrt.torch.patch import documents
from tests.torch.cases import Calls, assert_identical, error
from tests.torch.patch.models import (
    VERSION,
    assert_agree,
    assert_as_near,
    each_model,
    logits_apart,
    logits_of,
    names_of,
    new_model,
    own_model,
    packing,
    prompt,
    small_model,
    with_gradients,
)

KINDS = "cu_seq_lens_q", "seq_idx", "position_ids"
ONE_ROW, SHORT, SEVERAL_ROWS = [[20, 30]], [[1, 2, 1, 3, 9]], [[20, 5], [25], [2, 22, 1]]


def tokens_for(rows, place="cpu"):
    return prompt(place, sum(rows[0]), len(rows))


def model_for_packing(name, place):
    if name == "qwen4_exp" and VERSION < (5, 25):  # whose n-gram layer cannot be told of documents
        return new_model(name, ple_layer_ids=[]).to(place)
    return own_model(name, place)


def assert_apart(model, rows, place, *kinds, ignored="", **keywords):
    tokens = tokens_for(rows, place)
    expected = with_gradients(model, logits_apart(model, tokens, rows))
    with patch_transformers():
        logits = logits_of(model, tokens, **packing(rows, place, *kinds), **keywords)
        found = with_gradients(model, logits)
    keys = [key for key in expected if not (ignored and ignored in key)]
    assert_agree(*({key: x[key] for key in keys} for x in (found, expected)))


def without_attention(model):
    """Attention in plain PyTorch takes no notice of `seq_idx`, and mostly none of offsets."""
    torch.nn.init.zeros_(model.get_decoder().layers[1].self_attn.o_proj.weight)
    return model


@each_model
def test_a_flattened_batch(place, name):
    model = model_for_packing(name, place)
    if name == "glm5_next" and VERSION < (5, 26):  # whose attention knows nothing of documents
        assert_apart(without_attention(model), ONE_ROW, place, *KINDS, ignored="layers.1.self_attn")
    else:
        assert_apart(model, ONE_ROW, place, *KINDS)


@each_model
def test_by_positions_alone_where_attention_reads_them(place, name):
    model = model_for_packing(name, place)
    if name == "glm5_next" or (name.startswith("qwen4") and VERSION >= (5, 26)):
        assert_as_unpatched(model, tokens_for(ONE_ROW, place), **packing(ONE_ROW, place, KINDS[2]))
    else:
        assert_apart(model, SEVERAL_ROWS, place, "position_ids")


@each_model
def test_by_indices_in_several_rows(name):
    model = without_attention(model_for_packing(name, "cpu"))
    assert_apart(model, SEVERAL_ROWS, "cpu", "seq_idx", ignored="layers.1.self_attn")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [ONE_ROW, SHORT, SEVERAL_ROWS], ids=["one", "short", "several"])
def test_each_description_alone(place, kind, rows):
    model = without_attention(own_model(place=place))
    assert_apart(model, rows, place, kind, ignored="layers.1.self_attn")


@pytest.mark.parametrize("kind", KINDS[:2])
def test_beside_the_cache_that_a_model_makes_by_default(place, kind):
    model = without_attention(own_model(place=place))
    assert_apart(model, SEVERAL_ROWS, place, kind, ignored="layers.1.self_attn", use_cache=True)


def test_in_bfloat16(every_path):
    exact, model = (small_model("qwen3_5", every_path, x) for x in (torch.float32, torch.bfloat16))
    tokens = tokens_for(SHORT, every_path)
    apart = [with_gradients(x, logits_apart(x, tokens, SHORT)) for x in (model, exact)]
    with patch_transformers():
        logits = logits_of(model, tokens, **packing(SHORT, every_path, "position_ids"))
        assert_as_near(with_gradients(model, logits), *apart)


def test_positions_shared_by_all_rows_or_before_those_of_images():
    model, rows = small_model(), 2 * ONE_ROW
    positions = packing(ONE_ROW, "cpu", "position_ids")["position_ids"]
    assert_apart(model, rows, "cpu", position_ids=positions)
    assert_apart(model, rows, "cpu", position_ids=positions.expand(4, 2, -1))
    assert_as_unpatched(model, tokens_for(rows), position_ids=positions.expand(3, 2, -1))


@pytest.mark.parametrize("additive", [False, True])
def test_a_callers_mask_decides_whether_positions_begin_documents(additive):
    def mask(allowed):
        allowed = allowed.tril()[None, None]
        return torch.where(allowed, 0, torch.finfo().min) if additive else allowed

    model, (indices,) = small_model(), packing(ONE_ROW, "cpu", "seq_idx")["seq_idx"]
    same = indices[:, None] == indices
    assert_apart(model, ONE_ROW, "cpu", "position_ids", attention_mask=mask(same))
    positions = packing(ONE_ROW, "cpu", "position_ids")
    assert_as_unpatched(model, tokens_for(ONE_ROW), **positions, attention_mask=mask(same | True))


def assert_as_unpatched(model, tokens, **keywords):
    expected = logits_of(model, tokens, **keywords)
    with patch_transformers():
        assert error(logits_of(model, tokens, **keywords), expected) < 2e-5


@pytest.mark.parametrize(
    "beside",
    [{"use_cache": True}, {"use_cache": None}, {"attention_mask": torch.ones(1, 50, dtype=int)}],
    ids=["a cache", "the default cache", "a padding mask"],
)
def test_not_by_positions_where_attention_ignores_them(beside):
    positions = packing(ONE_ROW, "cpu", "position_ids")
    assert_as_unpatched(small_model(), tokens_for(ONE_ROW), **positions, **beside)


def test_by_the_rule_of_flash_attention():
    def offsets(positions, mask=None):
        config = SimpleNamespace(_attn_implementation="flash_attention_2")
        given = {"input_ids": positions, "position_ids": positions, "attention_mask": mask}
        return documents.of_model(config, given, True, True).offsets

    positions = torch.tensor([[2, 3, 7, 2, 2, 3]])
    (expected, _), _ = prepare_fa_kwargs_from_position_ids(positions)
    assert offsets(positions).tolist() == expected.tolist() == [0, 3, 4, 6]
    assert offsets(positions, torch.ones(1, 6)).tolist() == expected.tolist()
    assert offsets(positions, positions != 7) is None
    assert offsets(positions.expand(2, -1)) is None


@pytest.mark.parametrize(("kind", "reads"), [(KINDS[0], 0), (KINDS[1], 1), (KINDS[2], 1)])
def test_offsets_are_found_once_for_all_layers(place, kind, reads):
    def count_reads(**keywords):
        with Calls() as calls:
            logits_of(small_model("qwen3_5", place), tokens, **keywords)
        return sum(name in ("nonzero", "_local_scalar_dense") for name in names_of(calls.seen))

    tokens, keywords = tokens_for(ONE_ROW, place), packing(ONE_ROW, place, kind)
    # transformers reads positions too, for its mask.
    unpatched = count_reads(**keywords) if kind == "position_ids" else count_reads()
    with patch_transformers():
        assert count_reads(**keywords) == unpatched + reads


def test_a_layer_alone_takes_indices():
    layer, hidden = small_model().model.layers[0].linear_attn, torch.randn(1, 50, 32)
    expected = torch.cat([layer(x) for x in hidden.split(ONE_ROW[0], 1)], 1)
    with patch_transformers():
        assert error(layer(hidden, **packing(ONE_ROW, "cpu", "seq_idx")), expected) < 2e-5
        with pytest.raises(ValueError, match=r"seq_idx: expected shape \[B,T\] = \[1, 50\]"):
            layer(hidden, seq_idx=torch.zeros(50))


@pytest.mark.skipif(VERSION >= (5, 25), reason="from 5.25 on, this layer is kept apart too")
def test_an_ngram_layer_that_cannot_be_kept_apart_is_named():
    positions = packing(ONE_ROW, "cpu", "position_ids")
    with patch_transformers(), pytest.warns(UserWarning, match="Qwen4ExpTextPLELayer"):
        logits_of(small_model("qwen4_exp"), tokens_for(ONE_ROW), **positions)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_takes_offsets_and_refuses_to_count(cuda):
    layer = small_model("qwen3_5", cuda, torch.bfloat16).model.layers[0].linear_attn
    hidden = torch.randn(1, 50, 32, device=cuda, dtype=torch.bfloat16)
    offsets, indices = packing(ONE_ROW, cuda, *KINDS[:2]).values()
    graph = torch.cuda.CUDAGraph()
    with patch_transformers(), torch.no_grad():
        layer(hidden, cu_seq_lens_q=offsets)
        with torch.cuda.graph(graph):
            found = layer(hidden, cu_seq_lens_q=offsets)
        offsets[1] = 3
        graph.replay()
        assert error(found, layer(hidden, cu_seq_lens_q=offsets)) < 1e-3
        refused = pytest.raises(ValueError, match=r"seq_idx: a graph capture .* cu_seq_lens_q")
        with refused, torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer(hidden, seq_idx=indices)


@pytest.mark.parametrize("kind", ["on the left", "past the last offset", "one-token documents"])
def test_padding_changes_no_real_token_and_no_gradient(place, kind):
    model, tokens = small_model("qwen3_5", place), tokens_for(ONE_ROW, place)
    rows, real = [[50]] if kind == "on the left" else ONE_ROW, slice(50)
    expected = with_gradients(model, logits_apart(model, tokens, rows))
    padded = torch.cat([tokens, tokens[:, :7]], 1)
    keywords = packing([[20, 30, *7 * [1]]], place, "position_ids")
    if kind == "on the left":
        padded, real = padded.roll(7), slice(7, None)
        keywords = {"attention_mask": (torch.arange(57, device=place) >= 7).long()[None]}
    elif kind == "past the last offset":
        keywords |= packing(ONE_ROW, place, "cu_seq_lens_q")
    with patch_transformers():
        found = with_gradients(model, logits_of(model, padded, **keywords)[:, real])
    assert_agree(found, expected)


@pytest.mark.parametrize("kind", ["attention_mask", "cu_seq_lens_q"])
def test_nan_in_the_padding_reaches_no_real_token(place, kind):
    layer = small_model("qwen3_5", place).model.layers[0].linear_attn
    hidden, mask = torch.randn(1, 30, 32, device=place), torch.arange(30, device=place)[None] < 20
    keywords = {kind: mask} if kind == "attention_mask" else packing([[20]], place, kind)
    with patch_transformers():
        found = layer(hidden.masked_fill(~mask[..., None], torch.nan), **keywords)
        assert_identical(found[:, :20], layer(hidden, **keywords)[:, :20])
    assert found.isfinite().all()


def test_the_example_learns(place):
    losses = packed_finetuning.fine_tune(place, steps=20)
    assert losses[-1] < losses[0] / 2
