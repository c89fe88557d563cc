"""`dragonrt.MatmulPlan`."""

import struct
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from dragonrt.ops import checks
from dragonrt.ops.host import deliver
from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.configs import Types
from dragonrt.ops.matmul.product import MAX_SIZE, Product
from dragonrt.reference import matmul as reference
from dragonrt.runtime.arrays import RECORDINGS, Array, Layout, as_tensor, dense_layout
from dragonrt.runtime.device import Stream, cached_plan
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from dragonrt.runtime.errors import GpuUnavailableError
from dragonrt.runtime.install import current_gpu

EPILOGUE = "matmul::Blend"
_BLEND = struct.Struct("=2f")
_REMEMBERED_CALLS = 1024


class MatmulPlan:
    """c = alpha a b^T + beta c, for a [m,k], b [n,k] and c [m,n], with float32 sums.

    `dtype`, of a and b, is bfloat16 or float16. `out_dtype`, of c, is the same or float32. Making
    a plan compiles its kernel for the current GPU; without one, it serves NumPy arrays.
    """

    def __init__(
        self, m: int, n: int, k: int, dtype: Any = "bfloat16", out_dtype: Any = None
    ) -> None:
        self.m, self.n, self.k = (
            checks.integer(name, size, 1, MAX_SIZE) for name, size in (("m", m), ("n", n), ("k", k))
        )
        self.dtype = checks.dtype_argument("dtype", dtype, BFLOAT16, FLOAT16)
        out_dtype = self.dtype if out_dtype is None else out_dtype
        self.out_dtype = checks.dtype_argument("out_dtype", out_dtype, self.dtype, FLOAT32)
        self._problem = self.m, self.n, self.k, self.dtype, self.out_dtype
        # Packed launches by the identity of their arrays, forgotten when one of those dies.
        # ops/shortcut.py reads each array's layout, which takes longer than this whole call may.
        self._calls: dict[tuple[object, ...], tuple[Any, ...]] = {}
        with suppress(GpuUnavailableError):
            device = current_gpu()
            a, b = (dense_layout(device, (rows, self.k), self.dtype) for rows in (self.m, self.n))
            _check(*self._problem, a, b, dense_layout(device, (self.m, self.n), self.out_dtype))

    def __repr__(self) -> str:
        return "MatmulPlan({}, {}, {}, dtype='{}', out_dtype='{}')".format(*self._problem)

    def execute(
        self,
        a: Array,
        b: Array,
        c: Array,
        alpha: float = 1.0,
        beta: float = 0.0,
        stream: Stream = None,
    ) -> None:
        """Updates c [m,n] in place from a [m,k] and b [n,k], and allocates nothing.

        With beta = 0, c is not read.
        """
        try:
            enqueue, _ = self._calls[id(a), id(b), id(c), alpha, beta]
        except (KeyError, TypeError):
            pass
        else:
            if not RECORDINGS:  # a graph must hear of the arrays
                enqueue(stream)
                return
        self._execute_anew(a, b, c, alpha, beta, stream)

    def _execute_anew(
        self, a: Array, b: Array, c: Array, alpha: float, beta: float, stream: Stream
    ) -> None:
        left, right, result = as_tensor("a", a), as_tensor("b", b), as_tensor("c", c)
        alpha, beta = checks.finite_number("alpha", alpha), checks.finite_number("beta", beta)
        product = _check(*self._problem, left.layout, right.layout, result.layout)
        checks.apart({"a": left, "b": right, "c": result}, {"c": None})
        device = result.layout.device
        if product is None or device is None:
            checks.writeable("c", result)
            deliver(reference.matmul(a, b, c, alpha, beta, np.float32), result, self.out_dtype)
            return
        addresses = left.address, right.address, result.address
        packed = product.launch.pack(product.arguments(*addresses, _BLEND.pack(alpha, beta)))
        with device.on(stream) as handle:
            product.launch.submit(handle, packed)

        # Another library's array may move to other memory, so only CuPy's are remembered.
        if left.array is a and right.array is b and result.array is c:
            calls, key = self._calls, (id(a), id(b), id(c), alpha, beta)
            if len(calls) >= _REMEMBERED_CALLS:
                calls.clear()
            watchers = [weakref.ref(x, lambda _: calls.pop(key, None)) for x in (a, b, c)]
            calls[key] = device.repeater(product.launch, packed), watchers


@cached_plan
def _check(
    m: int, n: int, k: int, dtype: DType, out_dtype: DType, a: Layout, b: Layout, c: Layout
) -> Product | None:
    """None on the host."""
    device = checks.common_device({"a": a, "b": b, "c": c})
    for name, layout, axes, shape, expected in (
        ("a", a, "m,k", (m, k), dtype),
        ("b", b, "n,k", (n, k), dtype),
        ("c", c, "m,n", (m, n), out_dtype),
    ):
        checks.dtype(name, layout, expected)
        checks.shape(name, layout, axes, shape)
    checks.not_broadcast("c", c)
    if device is None:
        return None
    x = as_operands(a, b)
    target = choose.Target.of(device)
    config = choose.matmul_kernel(target, Types(dtype, dtype, out_dtype, EPILOGUE), x)
    return Product(device, config, x, c.batched(3))


def as_operands(a: Layout, b: Layout) -> choose.Operands:
    return choose.Operands(a.batched(3), b.batched(3))
