"""Making and undoing the patch, and what it says of the layers that it leaves alone."""

import functools
import gc
import importlib
import inspect
import sys
import warnings
from types import ModuleType

import pytest
import torch
import transformers

from dragonrt.torch import patch_transformers
from dragonrt.torch.patch.models import MODELS
from tests.torch.cases import Calls, assert_identical, error
from tests.torch.patch import models
from tests.torch.patch.models import logits_of, new_model, operators_of, prompt, small_model


def count_calls(model):
    return len(operators_of(lambda: logits_of(model, prompt("cpu", 3))))


def test_the_handle_names_its_models():
    assert list(MODELS) == list(models.MODELS)
    with patch_transformers() as patch:
        assert patch.models == tuple(models.PRESENT)
    assert len(patch.models) >= (11 if models.VERSION >= (5, 27) else 7)


def test_undone_with_the_last_of_its_handles():
    model = small_model()
    first, second = patch_transformers(), patch_transformers()
    first.undo()
    first.undo()
    assert count_calls(model) == 2
    second.undo()
    assert count_calls(model) == 0
    with pytest.raises(KeyError), patch_transformers():
        raise KeyError
    assert count_calls(model) == 0


def test_classes_keep_their_signatures_and_get_their_methods_back():
    model = small_model()
    classes = type(model.model), type(model.model.layers[0].linear_attn)
    gc.collect()
    patch_transformers().undo()  # an earlier test's checkpoint may have kept the methods in place
    before = [dict(vars(kind)) for kind in classes]
    signatures, names = [inspect.signature(kind.forward) for kind in classes], [*model.state_dict()]
    with patch_transformers():
        assert [inspect.signature(kind.forward) for kind in classes] == signatures
        assert [*model.state_dict()] == names
        logits = logits_of(model, prompt("cpu", 3))
    assert logits.requires_grad
    assert [dict(vars(kind)) for kind in classes] == before
    assert not any("dragonrt" in kind.forward.__code__.co_filename for kind in classes)


@pytest.mark.parametrize("hooked", ["before", "under the patch"])
@torch.no_grad()
def test_a_model_that_accelerate_has_offloaded(hooked):
    accelerate = pytest.importorskip("accelerate")
    model, tokens, rows = models.own_model(), prompt("cpu", 9, 1), [[4, 5]]
    expected = models.logits_apart(model, tokens, rows)
    offload = functools.partial(accelerate.cpu_offload, model, torch.device("cpu"))
    if hooked == "before":
        offload()
    with patch_transformers():
        if hooked != "before":
            offload()
        found = logits_of(model, tokens, **models.packing(rows, "cpu", "position_ids"))
    assert model.model.layers[0].linear_attn.conv1d.weight.is_meta
    assert error(found, expected) < 2e-5
    assert count_calls(model) == 0


def test_meta_tensors():
    layer = models.own_model().to("meta").model.layers[0].linear_attn
    hidden, indices = torch.empty(2, 9, 32, device="meta"), torch.empty(2, 9, device="meta")
    with patch_transformers():
        assert layer(hidden, seq_idx=indices).shape == hidden.shape


def test_another_activation_stays_as_it_is_with_a_warning():
    model = new_model(hidden_act="gelu")
    expected = logits_of(model, prompt())
    with patch_transformers(), pytest.warns(UserWarning, match="Qwen3_5GatedDeltaNet has .*gelu"):
        assert_identical(logits_of(model, prompt()), expected)


@pytest.mark.parametrize("name", ["kimi_linear", "olmo_hybrid"])
def test_an_imported_layer_that_is_unknown_is_named(monkeypatch, name):
    layer = MODELS[name].layer
    monkeypatch.delitem(MODELS, name)
    kind = getattr(importlib.import_module(f"transformers.models.{name}.modeling_{name}"), layer)
    forward = kind.forward
    with pytest.warns(UserWarning, match=f"{layer} is a delta-rule") as caught:
        patch = patch_transformers()
    with patch:
        assert kind.forward is forward
    assert len(caught) == 1


def test_an_unknown_layer_that_is_imported_later_is_named_once_it_is_built(monkeypatch):
    modeling = ModuleType("transformers_modules.remote.modeling_new")

    class NewDeltaNet(torch.nn.Linear):
        __module__ = modeling.__name__

        def forward(self, x):
            return modeling.chunk_gated_delta_rule(x)

    modeling.NewDeltaNet = NewDeltaNet
    with warnings.catch_warnings(action="error", category=UserWarning):
        patch_transformers().undo()  # it watches no longer, or there would be two warnings
        with patch_transformers():
            monkeypatch.setitem(sys.modules, modeling.__name__, modeling)
            with pytest.warns(UserWarning, match="NewDeltaNet") as caught:
                torch.nn.ModuleList([NewDeltaNet(1, 1), NewDeltaNet(1, 1)])
    assert len(caught) == 1


@pytest.mark.parametrize("version", ["4.57.6", "5.2.0", "5.16.1"])
def test_an_older_version_is_refused(monkeypatch, version):
    model = small_model()
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", version)
    with pytest.raises(ImportError, match=rf'got {version}. Run pip install "transformers>=5.17'):
        patch_transformers()
    assert count_calls(model) == 0


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs transformers 5\.17"):
        patch_transformers()


def test_split_sequence_holds_while_a_patch_asks_for_it():
    model, tokens = small_model(), prompt("cpu", 9, 1)
    packed = models.packing([[4, 5]], "cpu", "cu_seq_lens_q")

    def allowed():
        """By each pass of the layers: in training, and into a cache with and without packing."""
        with Calls() as calls:
            logits = logits_of(model, tokens)
            torch.autograd.grad(logits.sum(), model.get_input_embeddings().weight)
            for keywords in {}, packed:
                logits_of(model, tokens, use_cache=True, **keywords)
        names = [[x.name for x in operator._schema.arguments] for operator, _ in calls.ours()]
        pairs = zip(calls.ours(), names, strict=True)
        return [arguments[own.index("split_sequence")] for (_, arguments), own in pairs]

    with patch_transformers():
        with patch_transformers(split_sequence=True), patch_transformers():
            assert allowed() == [True] * 8
        assert allowed() == [False] * 8
