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
    """Looks at the models imported so far, and at each module built until the result is called."""
    seen = set(known)

    def look_at(kind: type) -> None:
        if kind not in seen:
            seen.add(kind)
            if _MODELING.fullmatch(kind.__module__) and _runs_delta_rule(kind):
                warn(kind, "is a delta-rule layer that dragonrt does not know")

    for name, module in list(sys.modules.items()):
        if _MODELING.fullmatch(name) and module is not None:
            for x in list(vars(module).values()):
                if isinstance(x, type) and issubclass(x, torch.nn.Module):
                    look_at(x)
    hook = torch.nn.modules.module.register_module_module_registration_hook(
        lambda _parent, _name, child: look_at(type(child))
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
