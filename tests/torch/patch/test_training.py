"""Whole models, forward and backward, and under what trainers do to them."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from dragonrt.torch import patch_transformers
from tests.torch.cases import Calls, assert_identical, error
from tests.torch.patch.models import (
    assert_agree,
    assert_as_near,
    each_model,
    logits_apart,
    logits_of,
    names_of,
    own_model,
    packing,
    prompt,
    small_model,
    with_gradients,
)

ROWS = [[20, 30]]


def trained(model, tokens, **keywords):
    return with_gradients(model, logits_of(model, tokens, **keywords))


@each_model
def test_logits_and_gradients(place, name):
    model, tokens = small_model(name, place), prompt(place)
    expected = trained(model, tokens)
    with patch_transformers(), Calls() as calls:
        found = trained(model, tokens)
    assert names_of(calls.ours()) == 2 * ["delta_layer"] + 2 * ["delta_layer_backward"]
    assert_agree(found, expected)


def test_bfloat16_is_as_near_to_float32_as_before(every_path):
    model, tokens = small_model("qwen3_5", every_path, torch.bfloat16), prompt(every_path, 35)
    exact, unpatched = trained(small_model("qwen3_5", every_path), tokens), trained(model, tokens)
    with patch_transformers():
        assert_as_near(trained(model, tokens), unpatched, exact)


@pytest.mark.parametrize("packed", [False, True], ids=["rows", "packed"])
def test_a_layer_adds_no_pass_over_memory_to_its_projections(place, packed):
    layer = small_model("qwen3_5", place, torch.bfloat16).model.layers[0].linear_attn
    hidden, grad = torch.randn(2, 2, 25, 32, device=place, dtype=torch.bfloat16)
    leaves = [hidden.requires_grad_(), *layer.parameters()]
    keywords = packing([[25], [5, 20]], place, "cu_seq_lens_q") if packed else {}
    with patch_transformers(), Calls() as calls:
        torch.autograd.grad(layer(hidden, **keywords), leaves, grad)
    passes = names_of(call for call in calls.seen if not call[0].is_view)
    # Three sums join the four input projections' gradients.
    expected = 15 * ["mm"] + 3 * ["add.Tensor"] + ["delta_layer", "delta_layer_backward"]
    assert sorted(name for name in passes if name != "_unsafe_view") == sorted(expected)


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("undone", [False, True], ids=["inside the block", "after the block"])
def test_checkpointing(place, reentrant, undone):
    model, tokens = own_model(place=place).train(), prompt(place, 50, 1)
    expected = with_gradients(model, logits_apart(model, tokens, ROWS))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with patch_transformers() as patch, Calls() as calls:
        logits = model(tokens, **packing(ROWS, place, "position_ids")).logits
        if undone:
            patch.undo()
            logits_of(model, tokens)  # is no longer patched
        found = with_gradients(model, logits)
    assert names_of(calls.ours()).count("delta_layer") == 4
    assert_agree(found, expected)


@pytest.fixture
def mesh(place, tmp_path, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo" if place == "cpu" else "nccl", store=store, rank=0, world_size=1)
    yield init_device_mesh(place, (1,))
    dist.destroy_process_group()


def test_fsdp2_with_bfloat16_parameters(place, mesh):
    def sharded(logits):
        found = with_gradients(model, logits)
        return {key: x if key == "logits" else x.to_local() for key, x in found.items()}

    model, tokens = own_model(place=place), prompt(place, 50, 1)
    exact = with_gradients(model, logits_apart(model, tokens, ROWS))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    unpatched = sharded(logits_apart(model, tokens, ROWS))
    with patch_transformers():
        found = sharded(logits_of(model, tokens, **packing(ROWS, place, "position_ids")))
    assert_as_near(found, unpatched, exact)


class LowRankAdapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, 4, bias=False)
        self.up = torch.nn.Linear(4, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "olmo_hybrid"])
def test_lora_on_every_projection(place, name):
    model, tokens = own_model(name, place).requires_grad_(False), prompt(place)
    for layer in model.model.layers[::2]:
        for key, child in list(layer.linear_attn.named_children()):
            if isinstance(child, torch.nn.Linear):
                setattr(layer.linear_attn, key, LowRankAdapter(child).to(place))
    expected = trained(model, tokens)
    with patch_transformers():
        assert_agree(trained(model, tokens), expected)
    assert len(expected) > 12


def test_lora_of_peft():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4,
        target_modules="all-linear",
        modules_to_save=["linear_attn.norm"],
        init_lora_weights=False,
    )
    model, tokens = peft.get_peft_model(own_model(), config), prompt("cpu", 50, 1)
    expected = with_gradients(model, logits_apart(model, tokens, ROWS))
    with patch_transformers():
        assert_agree(trained(model, tokens, **packing(ROWS, "cpu", "position_ids")), expected)


def test_float16_autocast_with_a_scaled_loss(place):
    def scaled():
        with torch.autocast(place, torch.float16):
            logits = logits_of(model, tokens)
        return with_gradients(model, logits, scale=4096.0)

    model, tokens = small_model("qwen3_5", place), prompt(place, 35)
    exact, unpatched = trained(model, tokens), scaled()
    with patch_transformers():
        assert_as_near(scaled(), unpatched, exact)


@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_one_compiled_graph_serves_every_packing(place, checkpointed):
    model, tokens = own_model(place=place).train(), prompt(place, 50, 1)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows, stance in (([[20, 30]], "default"), ([[1, 2, 40, 7]], "fail_on_recompile")):
        keywords = packing(rows, place, "cu_seq_lens_q", "position_ids")
        torch._dynamo.mark_dynamic(keywords["cu_seq_lens_q"], 0)
        expected = with_gradients(model, logits_apart(model, tokens, rows))
        with patch_transformers(), torch.compiler.set_stance(stance):
            found = with_gradients(model, logits_of(compiled, tokens, **keywords))
        assert_agree(found, expected)


def test_a_compiled_model_follows_the_patch_and_finds_documents_by_their_positions():
    model, tokens = small_model(), prompt("cpu", 50, 1)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    run = functools.partial(logits_of, compiled, tokens, **packing(ROWS, "cpu", "position_ids"))
    with torch.no_grad():
        unpatched, expected = run(), logits_apart(model, tokens, ROWS)
        with patch_transformers():
            assert error(run(), expected) < 2e-5 < error(unpatched, expected)
        assert_identical(run(), unpatched)


def test_later_tokens_and_batch_mates_change_no_earlier_bit(place):
    model = small_model("qwen3_5", place, torch.bfloat16)
    embedded = model.get_input_embeddings()(prompt(place, 90)).detach()
    changed = embedded.clone()
    changed[0, 70:] *= -300
    changed[1] *= -300
    with patch_transformers():
        before, after = (logits_of(model, None, inputs_embeds=x)[0] for x in (embedded, changed))
        # Here no norm takes the factor away before the gates see it.
        layer = model.model.layers[0].linear_attn
        assert_identical(layer(changed)[0, :70], layer(embedded)[0, :70])
    assert_identical(after[:70], before[:70])
    assert error(after[70:], before[70:]) > 0.1
