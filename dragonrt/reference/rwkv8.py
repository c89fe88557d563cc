"""The RWKV-8 recurrence, on query [B,H,T,L], value [B,1 or H,T,E] and decay [H,L].

The states are rho [B,H,L,E] and rho_norm [B,H,L]. Each function computes in the type of its
arguments, which is one for all. Nothing here calls matmul, so CuPy can capture it.
"""

from dragonrt.reference.arrays import Array, namespace

EPSILON = 1e-6


def token_loop(
    query: Array, value: Array, decay: Array, rho: Array, rho_norm: Array
) -> tuple[Array, Array, Array]:
    """The definition. Returns the context and the final states."""
    context = namespace(query).empty((*query.shape[:3], value.shape[3]), query.dtype)
    for t in range(query.shape[2]):
        q = query[:, :, t]
        reading = q / (q.sum(2, keepdims=True) + EPSILON) / (rho_norm + EPSILON)
        context[:, :, t] = (reading[..., None] * rho).sum(2)
        rho = decay[..., None] * rho + q[..., None] * value[:, :, t, None]
        rho_norm = decay * rho_norm + q
    return context, rho, rho_norm


def backward(
    query: Array,
    value: Array,
    decay: Array,
    rho: Array,
    rho_norm: Array,
    grad_context: Array,
    grad_rho: Array,
    grad_rho_norm: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """The gradients of query, value, decay, rho and rho_norm: the token loop and its reverse.

    The first loop also carries the derivative of rho by the decay, so no history of rho is kept.
    """
    xp = namespace(query)
    norms, recalled = xp.empty_like(query), xp.empty_like(query)
    totals = query.sum(3, keepdims=True) + EPSILON
    derivative, d_decay = xp.zeros_like(rho), xp.zeros_like(rho_norm)
    for t in range(query.shape[2]):
        q, g = query[:, :, t], grad_context[:, :, t, None]
        norms[:, :, t] = rho_norm
        recalled[:, :, t] = (rho * g).sum(3) / (rho_norm + EPSILON)
        d_decay += q / totals[:, :, t] / (rho_norm + EPSILON) * (derivative * g).sum(3)
        derivative = decay[..., None] * derivative + rho
        rho = decay[..., None] * rho + q[..., None] * value[:, :, t, None]
        rho_norm = decay * rho_norm + q
    d_decay += (grad_rho * derivative).sum(3)

    d_query, by_head = xp.empty_like(query), xp.empty_like(grad_context)
    for t in reversed(range(query.shape[2])):
        q, p, total = query[:, :, t], recalled[:, :, t], totals[:, :, t]
        reading = q / total / (norms[:, :, t] + EPSILON)
        through_weights = (p - (p * q).sum(2, keepdims=True) / total) / total
        d_query[:, :, t] = (
            through_weights + (grad_rho * value[:, :, t, None]).sum(3) + grad_rho_norm
        )
        by_head[:, :, t] = (grad_rho * q[..., None]).sum(2)
        d_decay += grad_rho_norm * norms[:, :, t]
        grad_rho = decay[..., None] * grad_rho + reading[..., None] * grad_context[:, :, t, None]
        grad_rho_norm = decay * grad_rho_norm - reading * p
    d_value = by_head.sum(1, keepdims=True) if value.shape[1] == 1 else by_head
    return d_query, d_value, d_decay.sum(0), grad_rho, grad_rho_norm
