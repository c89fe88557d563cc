"""Warns of the delta-rule layers in transformers that the patch leaves as they are."""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Collection

import torch

_MODELING = re.compile(
    r"transformers(\.models|_modules)\..*modeling_\w+"
)  # the second: remote code
_DELTA_RULE = re.compile(r"delta_rule|delta_attention|_kda\b")


def watch(known: Collection[type]) -> Callable[[], None]:
    """Looks at the models imported so far, and at those built until the result is called."""
    seen = set()

    def look_at(name: str) -> None:
        if name in seen or not _MODELING.fullmatch(name):
            return
        seen.add(name)
        for x in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            own = isinstance(x, type) and x.__module__ == name
            if own and x not in known and _runs_delta_rule(x):
                warn(x, "is a delta-rule layer that dragonrt does not know")

    for name in list(sys.modules):
        look_at(name)
    # A forward pass registers no parameter, so this costs it nothing and is never compiled.
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda module, *_: look_at(type(module).__module__)
    )
    return hook.remove  # type: ignore[no-any-return]


def warn(kind: type, reason: str) -> None:
    if not torch.compiler.is_compiling():  # where a warning would break the graph
        warnings.warn(
            f"patch_transformers: {kind.__name__} {reason}. It stays as it is, and may let one "
            "packed document read another",
            stacklevel=2,
        )


def _runs_delta_rule(kind: type) -> bool:
    """Whether its own forward method calls a function with such a name."""
    code = getattr(inspect.unwrap(vars(kind).get("forward", object)), "__code__", None)
    return code is not None and any(map(_DELTA_RULE.search, code.co_names))
