"""The forward methods that take the place of transformers' own.

Each calls the original while no patch is open. That matters to a model which has kept a method, as
accelerate's hooks do, and while a checkpoint still waits for its backward pass.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any, TypeAlias

import torch

from dragonrt.runtime.private import ACCELERATE_FORWARD
from dragonrt.torch.patch import documents, mixer, ngrams, unknown
from dragonrt.torch.patch.models import Model

Method: TypeAlias = Callable[..., Any]


class Switch:
    def __init__(self) -> None:
        self.on = False
        self.split_sequence = False  # outlasts the last patch, for the passes below
        # One that outlives its forward pass is held by a checkpoint, which will run layers again.
        self.passes: weakref.WeakSet[documents.Documents] = weakref.WeakSet()


SWITCH = Switch()


def replacements(modeling: ModuleType, model: Model) -> Iterator[tuple[type, str, object]]:
    """What to set which attribute of which class to."""
    layer, stack = getattr(modeling, model.layer), getattr(modeling, model.stack)
    methods = {layer: _layer_method(layer.forward, model)}
    ngram_layer, unreached = getattr(modeling, model.ngram_layer or "", None), None
    if ngram_layer and inspect.getfullargspec(inspect.unwrap(ngram_layer.forward)).varkw:
        methods[ngram_layer] = _ngram_method(ngram_layer.forward)
    else:
        unreached = ngram_layer
    # Qwen4's compressed attention has a mask of its own, which takes no notice of positions.
    reads_positions = hasattr(modeling, "create_causal_mask")
    methods[stack] = _stack_method(stack.forward, reads_positions, unreached)
    for owner, method in methods.items():
        yield owner, ACCELERATE_FORWARD, _redirection(owner.forward, method)
        yield owner, "forward", functools.wraps(owner.forward)(method)


def _is_patched(keywords: dict[str, Any]) -> bool:
    """Whether a layer's call is made under a patch, or repeats one that was."""
    if documents.KEYWORD not in keywords:
        return SWITCH.on
    if not torch.compiler.is_compiling():
        SWITCH.passes.add(keywords[documents.KEYWORD])
    return True


def _layer_method(original: Method, model: Model) -> Method:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_patched(keywords):
            if self.activation in mixer.ACTIVATIONS:
                return mixer.forward(model, SWITCH.split_sequence, self, *arguments, **keywords)
            unknown.warn(type(self), f"has the activation {self.activation!r}, not SiLU")
        return original(self, *arguments, **keywords)

    return forward


def _ngram_method(original: Method) -> Method:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_patched(keywords):
            return ngrams.forward(original, self, *arguments, **keywords)
        return original(self, *arguments, **keywords)

    return forward


def _stack_method(original: Method, reads_positions: bool, unreached: type | None) -> Method:
    """`unreached` is an n-gram layer that is handed no keywords, and so learns of no documents."""
    from transformers.utils.generic import merge_with_config_defaults

    names = list(inspect.signature(original).parameters)[1:]
    # The model's own rule, which also looks at its configuration and at checkpointing.
    makes_cache = merge_with_config_defaults(lambda _, **keywords: keywords.get("use_cache"))

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if SWITCH.on:
            given = dict(zip(names, arguments, strict=False)) | keywords
            cache = given.get("cache", given.get("past_key_values"))
            has_cache = cache is not None or makes_cache(self, use_cache=given.get("use_cache"))
            found = documents.of_model(self.config, given, bool(has_cache), reads_positions)
            packed = found.offsets is not None or given.get("cu_seq_lens_q") is not None
            if packed and unreached and self.config.ple_layer_ids:
                unknown.warn(unreached, "is told of no documents by this version of transformers")
            keywords[documents.KEYWORD] = found
        return original(self, *arguments, **keywords)

    return forward


def _redirection(original: Method, method: Method) -> property:
    """A module that accelerate has hooked calls the method that it had then, not its class's."""

    def get(module: Any) -> Any:
        if ACCELERATE_FORWARD not in vars(module):
            raise AttributeError(ACCELERATE_FORWARD)
        kept = vars(module)[ACCELERATE_FORWARD]
        return MethodType(method, module) if getattr(kept, "__func__", None) is original else kept

    return property(
        get,
        lambda module, kept: vars(module).update({ACCELERATE_FORWARD: kept}),
        lambda module: vars(module).pop(ACCELERATE_FORWARD),
    )
