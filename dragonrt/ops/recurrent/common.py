"""The checks and shapes that recurrent attention and RWKV-8 share."""

from typing import Any

import numpy as np

from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Array, Layout, working_type


def context(query: Layout, value: Layout) -> Result:
    batch, heads, tokens, _ = checks.rank(query, "B,H,T,L")
    columns = checks.rank(value, "B,1 or H,T,E")[3]
    return Result("B,H,T,E", (batch, heads, tokens, columns), query.dtype)


def rho(query: Layout, value: Layout, dtype: DType) -> Result:
    batch, heads, _, channels = query.shape
    return Result("B,H,L,E", (batch, heads, channels, value.shape[3]), dtype)


def rho_norm(query: Layout, dtype: DType) -> Result:
    batch, heads, _, channels = query.shape
    return Result("B,H,L", (batch, heads, channels), dtype)


def check_rows(query: Layout, value: Layout, grad_context: Layout | None, precision: str) -> None:
    checks.one_of("precision", precision, checks.PRECISIONS)
    checks.floating(query)
    checks.dtype(value, query.dtype)
    axes, shape, _ = context(query, value)
    (batch, heads, tokens, columns), channels = shape, query.shape[3]
    checks.shape(value, "B,1 or H,T,E", (batch, 1 if value.shape[1] == 1 else heads, *shape[2:]))
    for x, sizes in ((query, (heads, channels)), (value, (columns,))):
        if min(sizes) < 1 or max(*sizes, tokens) > MAX_SIZE:
            raise ValueError(
                f"{x.name}: expected H, L and E from 1, and sizes up to {MAX_SIZE}, "
                f"got shape {list(x.shape)}"
            )
    if grad_context:
        checks.dtype(grad_context, query.dtype)
        checks.shape(grad_context, axes, shape)


def check_states(expected: Result, *states: Layout | None) -> None:
    for state in states:
        if state:
            checks.state_dtype(state)
            checks.shape(state, expected.axes, expected.shape)


def state_type(state_out: Layout | None, *inputs: Layout | None) -> DType:
    return state_out.dtype if state_out else working_type(*inputs)


def on_host(x: Any, *names: str) -> list[Array]:
    """The named fields of `x` in the type to compute in, with defaults for those that are None."""
    dtype = working_type(*(array for name, array in x._asdict().items() if name != "decay"))
    (batch, heads, _, channels), columns = x.query.shape, x.value.shape[3]

    def array(name: str) -> Array:
        given = getattr(x, name)
        if name == "decay":
            return (
                np.ones(heads, dtype)
                if given is None
                else given.reshape(given.shape[-2:]).astype(dtype)
            )
        if given is not None:
            return given.astype(dtype)
        norms = batch, heads, channels
        return np.zeros(norms if name.endswith("norm") else (*norms, columns), dtype)

    return list(map(array, names))
