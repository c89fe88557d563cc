"""`dragonrt.MatmulPlan`."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.configs import Types
from dragonrt.ops.matmul.params import BLEND
from dragonrt.ops.matmul.product import MAX_SIZE, product
from dragonrt.reference import matmul as reference
from dragonrt.runtime import checks
from dragonrt.runtime.arch import Target
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from dragonrt.runtime.layout import Array, Layout, Scalar, dense
from dragonrt.runtime.operation import Operation, precompile
from dragonrt.runtime.recording import RECORDINGS
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream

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
        self._options = Options(self.m, self.n, self.k, self.dtype, self.out_dtype)
        # Packed launches by the identity of their arrays, forgotten when one of those dies. Reading
        # three arrays' layouts would take longer than this whole call may.
        self._calls: dict[tuple[object, ...], tuple[Callable[[Stream], None], object]] = {}
        precompile(lambda target: dense_script(target, self._options))

    def __repr__(self) -> str:
        return "MatmulPlan({}, {}, {}, dtype='{}', out_dtype='{}')".format(*self._options)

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
        arguments = a, b, alpha, beta, c
        MATMUL.run(arguments, self._options, stream)
        if frozen := MATMUL.freeze(arguments, self._options):
            calls, key = self._calls, (id(a), id(b), id(c), alpha, beta)
            if len(calls) >= _REMEMBERED_CALLS:
                calls.clear()
            calls[key] = frozen, [weakref.ref(x, lambda _: calls.pop(key, None)) for x in (a, b, c)]


class Arguments(NamedTuple):
    a: Layout
    b: Layout
    alpha: Scalar
    beta: Scalar
    c: Layout


class Options(NamedTuple):
    m: int
    n: int
    k: int
    dtype: DType
    out_dtype: DType


class _Matmul(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ()
    updates = ("c",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        return ()

    def check(self, x: Arguments, options: Options) -> None:
        m, n, k, dtype, out_dtype = options
        for array, axes, shape, expected in (
            (x.a, "m,k", (m, k), dtype),
            (x.b, "n,k", (n, k), dtype),
            (x.c, "m,n", (m, n), out_dtype),
        ):
            checks.dtype(array, expected)
            checks.shape(array, axes, shape)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        operands = choose.Operands(x.a.batched(3), x.b.batched(3))
        types = Types(x.a.dtype, x.b.dtype, x.c.dtype, BLEND)
        config = choose.matmul_kernel(script.target, types, operands)
        product(script, config, operands, x.c.batched(3), BLEND(alpha=x.alpha, beta=x.beta))

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        result = reference.matmul(x.a, x.b, x.c, x.alpha, x.beta, np.float32)
        with np.errstate(over="ignore"):  # out of range becomes infinite, as on the GPU
            x.c[...] = result
        return ()


MATMUL = _Matmul()


def dense_script(target: Target, options: Options) -> Script:
    m, n, k, dtype, out_dtype = options
    a, b, c = dense("a", (m, k), dtype), dense("b", (n, k), dtype), dense("c", (m, n), out_dtype)
    return MATMUL.script(target, options, a=a, b=b, c=c, alpha=Scalar("alpha"), beta=Scalar("beta"))
