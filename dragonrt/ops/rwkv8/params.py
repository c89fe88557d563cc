"""The structures of the kernels in kernels/rwkv8."""

from dragonrt.ops.params import ANY_FLOATS
from dragonrt.ops.recurrent import params as recurrent
from dragonrt.runtime.params import I32, POINTER, Struct, View

SWEEP = Struct(
    "rwkv8::Sweep",
    query=View(4),
    value=View(4),
    decay=ANY_FLOATS,
    rho=View(4),
    rho_norm=View(3),
    heads=I32,
    tokens=I32,
    channels=I32,
    columns=I32,
    splits=I32,
    slabs=I32,
)
FORWARD = Struct(
    "rwkv8::forward::Call",
    sweep=SWEEP,
    rho_out=View(4),
    rho_norm_out=View(3),
    parts=View(5),
    totals=View(4),
)
RECALL = Struct(
    "rwkv8::recall::Call", sweep=SWEEP, grad_context=View(4), recalled=POINTER, agreements=POINTER
)
REVERSE = Struct(
    "rwkv8::reverse::Call",
    sweep=SWEEP,
    grad_context=View(4),
    recalled=POINTER,
    agreements=POINTER,
    grad_rho=View(4),
    grad_rho_norm=View(3),
    query_gradient=View(4),
    parts=View(5),
    rho_gradient=View(4),
    rho_norm_gradient=View(3),
    decay_parts=View(3),
    adds=I32,
    summands=I32,
)
COMBINE = Struct(
    "rwkv8::combine::Call",
    parts=View(5),
    totals=View(4),
    out=View(4),
    decay_parts=View(3),
    decay_gradient=ANY_FLOATS,
    splits=I32,
    heads_in_each=I32,
    batches=I32,
    heads=I32,
    tokens=I32,
    columns=I32,
    channels=I32,
    row_blocks=I32,
)
TOKEN = Struct("rwkv8::token::Call", sweep=recurrent.SWEEP, rho_norm=View(3))
TOKEN_FINISH = Struct(
    "rwkv8::token::FinishCall",
    parts=recurrent.FINISH,
    query=View(4),
    rho_norm=View(3),
    rho_norm_out=View(3),
)
