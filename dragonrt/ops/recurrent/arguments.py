"""The arguments that recurrent attention and RWKV-8 share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dragonrt.ops import checks
from dragonrt.ops.host import working_type
from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.runtime.arrays import Array, Layout, Shape, dense_layout
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import DType

WRITTEN = {"out": None, "rho_out": "rho", "rho_norm_out": "rho_norm"}  # for `checks.apart`
_STATE_AXES = {"rho": "B,H,L,E", "rho_norm": "B,H,L"}


class Problem(NamedTuple):
    device: Device | None
    batch: int
    heads: int
    tokens: int
    channels: int
    columns: int
    element: DType
    state_type: DType

    @property
    def context(self) -> Layout:
        shape = self.batch, self.heads, self.tokens, self.columns
        return dense_layout(self.device, shape, self.element)

    def state(self, name: str) -> Layout:
        """Of "rho" or "rho_norm"."""
        shape: Shape = self.batch, self.heads, self.channels, self.columns
        return dense_layout(self.device, shape if name == "rho" else shape[:3], self.state_type)

    def outputs(
        self, given: Mapping[str, Layout], states: Sequence[str], return_state: bool
    ) -> dict[str, Layout | None]:
        finals = {f"{name}_out": given.get(f"{name}_out", self.state(name)) for name in states}
        return {
            "out": given.get("out", self.context),
            **(finals if return_state else dict.fromkeys(finals)),
        }

    def gradients(
        self, given: Mapping[str, Layout], names: Sequence[str]
    ) -> dict[str, Layout | None]:
        layouts = {f"{name}_gradient": given.get(name) for name in names}
        return {
            name: x and dense_layout(self.device, x.shape, x.dtype) for name, x in layouts.items()
        }


def problem(given: Mapping[str, Layout], return_state: bool = True) -> Problem:
    """Checks all but the decay's shape. Arrays go by the names of their arguments."""
    device, query, value = checks.common_device(given), given["query"], given["value"]
    checks.floating("query", query)
    checks.dtype("value", value, query.dtype)
    batch, heads, tokens, channels = checks.rank("query", query, "B,H,T,L")
    _, value_heads, _, columns = checks.rank("value", value, "B,1 or H,T,E")
    checks.shape(
        "value", value, "B,1 or H,T,E", (batch, 1 if value_heads == 1 else heads, tokens, columns)
    )
    for name, sizes in (("query", (heads, channels)), ("value", (columns,))):
        if min(sizes) < 1 or max(*sizes, tokens) > MAX_SIZE:
            raise ValueError(
                f"{name}: expected H, L and E from 1, and sizes up to {MAX_SIZE}, "
                f"got shape {list(given[name].shape)}"
            )
    found = Problem(
        device, batch, heads, tokens, channels, columns, query.dtype, _state_type(given)
    )
    for name, layout in given.items():
        state = name.removeprefix("grad_").removesuffix("_out")
        if name == "decay":
            checks.floating(name, layout)
        elif name in ("out", "grad_context"):
            checks.dtype(name, layout, query.dtype)
            checks.shape(name, layout, "B,H,T,E", found.context.shape)
        elif state in _STATE_AXES:
            checks.state_dtype(name, layout)
            checks.shape(name, layout, _STATE_AXES[state], found.state(state).shape)
        if name.endswith("out"):
            checks.not_broadcast(name, layout)
            if name != "out" and not return_state:
                raise ValueError(f"{name}: expected None with return_state=False, got an array")
    return found


def _state_type(arrays: Mapping[str, Array | Layout]) -> DType:
    return working_type(*(x for name, x in arrays.items() if name != "decay"))


def on_host(arrays: Mapping[str, Array], *names: str) -> list[Array]:
    """The named arrays in the type to compute in, with their defaults for those not given."""
    dtype, (batch, heads, _, channels) = _state_type(arrays), arrays["query"].shape
    state_shape = batch, heads, channels, arrays["value"].shape[3]

    def array(name: str) -> Array:
        if name == "decay":
            decay = arrays.get(name, np.ones(heads))
            return decay.reshape(decay.shape[-2:]).astype(dtype)
        if name in arrays:
            return arrays[name].astype(dtype)
        return np.zeros(state_shape[:3] if name.endswith("norm") else state_shape, dtype)

    return list(map(array, names))
