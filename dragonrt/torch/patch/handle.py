"""Puts the patch into transformers, and takes it out again."""

import importlib
import importlib.util
import re
from contextlib import ExitStack
from types import ModuleType
from typing import Self

from dragonrt.torch.patch import unknown
from dragonrt.torch.patch.methods import SWITCH, replacements
from dragonrt.torch.patch.models import MODELS

_OLDEST = 5, 17
_NEEDS = "patch_transformers needs transformers {}.{} or later".format(*_OLDEST)
_INSTALL = 'Run pip install "transformers>={}.{},<6"'.format(*_OLDEST)

_open_patches: dict["Patch", bool] = {}  # whether each allows a split
_installed: set[str] = set()
_methods, _warnings = ExitStack(), ExitStack()


class Patch:
    """In force until `undo`, or until the end of its `with` block.

    `models` has the names of the models that it patched, such as "qwen3_5".
    """

    models: tuple[str, ...] = ()

    def undo(self) -> None:
        """The models are as before once every patch is undone. Undoing twice is harmless."""
        _open_patches.pop(self, None)
        if _open_patches:
            SWITCH.split_sequence = any(_open_patches.values())
            return
        SWITCH.on = False
        _warnings.close()
        if not SWITCH.passes:  # or else the methods stay, for those passes alone
            _methods.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def patch_transformers(*, split_sequence: bool = False) -> Patch:
    """Makes the delta-rule layers of transformers run on `DeltaLayer`, between their projections.

    It holds for the whole process, and for models that exist already. It needs transformers 5.17
    or later, and warns of any such layer that it does not know.

    `split_sequence` is that of `DeltaLayer.forward`. It holds while any open patch asks for it.
    """
    found = _modeling_modules()
    if not _open_patches:
        layers = [getattr(modeling, MODELS[name].layer) for name, modeling in found.items()]
        _warnings.callback(unknown.watch(layers))
    for name in found.keys() - _installed:
        _install(name, found[name])
    patch = Patch()
    patch.models = tuple(found)
    _open_patches[patch] = bool(split_sequence)
    SWITCH.on, SWITCH.split_sequence = True, any(_open_patches.values())
    return patch


def _install(model: str, modeling: ModuleType) -> None:
    for owner, name, replacement in list(replacements(modeling, MODELS[model])):
        if name in vars(owner):
            _methods.callback(setattr, owner, name, vars(owner)[name])
        else:
            _methods.callback(delattr, owner, name)
        setattr(owner, name, replacement)
    _installed.add(model)
    _methods.callback(_installed.remove, model)


def _modeling_modules() -> dict[str, ModuleType]:
    """Of the known models that this version has, under the names of their classes."""
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(f"{_NEEDS}. {_INSTALL}", name="transformers")
    version = importlib.import_module("transformers").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise ImportError(f"{_NEEDS}, got {version}. {_INSTALL}", name="transformers")
    found = {}
    for name, model in MODELS.items():
        if importlib.util.find_spec(package := f"transformers.models.{name}"):
            modeling = importlib.import_module(f"{package}.modeling_{name}")
            if hasattr(modeling, model.layer) and hasattr(modeling, model.stack):
                found[name] = modeling
    return found
