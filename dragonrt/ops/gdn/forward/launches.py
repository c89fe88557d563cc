"""The forward pass's launches, for the design that `choose` picked."""

from dragonrt.ops.gdn.choose import Design, Kernels
from dragonrt.ops.gdn.forward import kda, multiply_add, sm80, sm90, sm90_fp32
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.stages.gather import vector_rows
from dragonrt.ops.gdn.stages.norm import GatedNorm
from dragonrt.runtime.dtypes import FLOAT16, FLOAT32, DType
from dragonrt.runtime.script import Script


def forward(
    script: Script, design: Design, x: Rule, precision: str, norm: GatedNorm | None = None
) -> None:
    """Only the SM90_FP32 kernels take a `norm`, which they apply on the way out."""
    if design.kernels is Kernels.MULTIPLY_ADD:
        multiply_add.launch(script, x, design.algorithm)
    elif x.by_channel:
        kda.launch(script, design, x)
    elif design.kernels is Kernels.SM90_FP32:
        sm90_fp32.launch(script, _with_vector_rows(script, x, FLOAT32), precision, norm)
    else:
        if design.cut:
            _precompile_unsplit(script, design, x, precision)
        x = _with_vector_rows(script, x, tensor_core_type(x.q.dtype))
        if design.kernels is Kernels.SM80:
            sm80.launch(script, x)
        else:
            sm90.launch(script, x, design.cut)


def _precompile_unsplit(script: Script, design: Design, x: Rule, precision: str) -> None:
    """So that a shorter call compiles nothing after one that was split."""
    kernels = Kernels.SM90_FP32 if x.q.dtype == FLOAT32 else Kernels.SM90
    unsplit = script.nested()
    forward(unsplit, Design(kernels, design.algorithm), x, precision)
    script.precompile(*unsplit.configs)


def tensor_core_type(element: DType) -> DType:
    return FLOAT16 if element == FLOAT32 else element


def _with_vector_rows(script: Script, x: Rule, element: DType) -> Rule:
    q, k, v = [vector_rows(script, rows, element) for rows in (x.q, x.k, x.v)]
    return x if q is x.q and k is x.k and v is x.v else x._replace(q=q, k=k, v=v)
