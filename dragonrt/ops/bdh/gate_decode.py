"""The forward pass's gate, decoder and norms as one product, kernels/bdh/gate_decode.cuh."""

from dragonrt.ops.bdh import kernels
from dragonrt.ops.bdh.norms import Norm
from dragonrt.ops.bdh.stages import Stages, flat
from dragonrt.ops.matmul.choose import Operands
from dragonrt.ops.matmul.configs import Box
from dragonrt.ops.matmul.product import split_count, split_product, tensor_map
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32
from dragonrt.runtime.layout import Layout

_TOKENS, _WIDTH = 128, 256  # of a block


def serves(stages: Stages) -> bool:
    """Whether it can run, and fills more than half of a block's tokens and columns."""
    problem = stages.problem
    return (
        stages.script.target.arch.features["wgmma"]
        and problem.operand == BFLOAT16
        and _WIDTH // 2 < problem.width <= _WIDTH
        and problem.batch * problem.tokens > _TOKENS // 2
    )


def launch(stages: Stages, context: Layout, fired: Layout, update: Layout, norm: Norm) -> None:
    problem, (kind, epilogue) = stages.problem, stages.norm_epilogue(norm)
    types, drops = (BFLOAT16, BFLOAT16, FLOAT32, kind, 1), problem.options.dropout > 0
    config = kernels.GateDecode(*types, _TOKENS, _WIDTH, problem.width, drops)
    script = stages.script.nested()
    x = Operands(flat(fired).batched(), stages.decoder.transposed().batched(), may_split=True)
    encoder_v = tensor_map(stages.encoder_v.batched(), Box(64, _WIDTH))
    splits = split_count(config, x, script.target.sm_count, stages.steps.setting.longest_sum)
    others = encoder_v, problem.dropout, kernels.CONTEXT(a=context, tokens=problem.tokens)
    split_product(script, config, x, flat(update), epilogue, splits, *others)
    stages.script.include(script)
