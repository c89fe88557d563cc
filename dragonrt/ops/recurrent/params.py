"""The structures of the kernels in kernels/recurrent."""

from dragonrt.ops.matmul.params import STORE, FusedEpilogue, product_call
from dragonrt.ops.params import ANY_FLOATS, any_floats
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, I64, TENSOR_MAP, Packed, Struct, View

DECAY = Struct("recurrent::Decay", heads=ANY_FLOATS)
RAMP = Struct("recurrent::Ramp", first=I32, step=I32)

ADD_WEIGHED = FusedEpilogue("recurrent::AddWeighed", 0, rows=View(4), decay=DECAY, ramp=RAMP)
CARRY = Struct("recurrent::Carry", decay=DECAY, tokens=I64)
SCAN_ENDS = Struct(
    "recurrent::ScanEnds", first=View(4), last=View(4), decay=DECAY, chunk_tokens=I32, reverse=I32
)

WEIGH = Struct(
    "recurrent::weigh::Call",
    x=View(5),
    out=View(4),
    decay=DECAY,
    ramp=RAMP,
    parts=I32,
    heads_in_each=I32,
    batches=I32,
    heads=I32,
    rows=I32,
    columns=I32,
    threads_each=I32,
)
MASK = Struct(
    "recurrent::mask::Call",
    queries=View(5),
    gradients=View(5),
    p=View(4),
    w=View(4),
    partials=View(3),
    decay=DECAY,
    query_parts=I32,
    gradient_parts=I32,
    heads=I32,
    tokens=I32,
    squares=I32,
)
DECAY_GRAD = Struct(
    "recurrent::decay_grad::Call",
    x=View(5),
    y=View(4),
    partials=View(3),
    decay=DECAY,
    ramp=RAMP,
    parts=I32,
    heads=I32,
    rows=I32,
    columns=I32,
    blocks=I32,
)
DECAY_GRAD_TOTAL = Struct(
    "recurrent::decay_grad::TotalCall", partials=View(3), out=ANY_FLOATS, batches=I64
)
PRODUCT = Struct(
    "recurrent::query_gradient::Product", a=TENSOR_MAP, b=TENSOR_MAP, call=product_call(STORE)
)
QUERY_GRADIENT = Struct(
    "recurrent::query_gradient::Call",
    earlier=PRODUCT,
    own=PRODUCT,
    later=PRODUCT,
    partials=View(3),
    decay=DECAY,
)
SWEEP = Struct(
    "recurrent::Sweep",
    query=View(4),
    value=View(4),
    state_in=View(4),
    state_out=View(4),
    parts=View(5),
    dots=View(5),
    decay=DECAY,
    heads=I32,
    tokens=I32,
    channels=I32,
    columns=I32,
    splits=I32,
    run=I32,
)
FINISH = Struct(
    "recurrent::finish::Call",
    parts=View(5),
    dots=View(5),
    value=View(4),
    context=View(4),
    decay=DECAY,
    splits=I32,
    dot_parts=I32,
    heads=I32,
    tokens=I32,
    columns=I32,
    channels=I32,
)
LONG_SWEEP = Struct(
    "recurrent::long_sweep::Call",
    query_map=TENSOR_MAP,
    value_map=TENSOR_MAP,
    query=View(4),
    value=View(4),
    state_in=View(4),
    state_out=View(4),
    parts=View(5),
    decay=DECAY,
    heads=I32,
    tokens=I32,
    channels=I32,
    columns=I32,
    splits=I32,
)
LONG_FINISH = Struct(
    "recurrent::long_finish::Call",
    parts=View(5),
    value=View(4),
    context=View(4),
    decay=DECAY,
    heads=I32,
    tokens=I32,
    columns=I32,
    splits=I32,
)


def pack_decay(decay: Layout | None) -> Packed | None:
    return decay and DECAY(heads=any_floats(decay))
