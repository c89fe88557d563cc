"""What every design of the backward pass is given."""

from typing import NamedTuple

from dragonrt.runtime.layout import Layout, Scalar


class Arguments(NamedTuple):
    """`grad_x` is given, and `x_gradient` is a result. Designs see states as [N,Hv,K,V]."""

    q: Layout
    k: Layout
    v: Layout
    g: Layout
    beta: Layout
    grad_output: Layout
    initial_state: Layout | None
    grad_state: Layout | None
    cu_seqlens: Layout | None
    scale: Scalar | float | None
    q_gradient: Layout
    k_gradient: Layout
    v_gradient: Layout
    g_gradient: Layout
    beta_gradient: Layout
    initial_state_gradient: Layout | None

    @property
    def output_scale(self) -> Scalar | float:
        return self.scale or self.q.shape[3] ** -0.5


class Options(NamedTuple):
    head_map: str = "grouped"
    state_layout: str = "kv"
    precision: str = "highest"
    algorithm: str = "auto"
    normalize_qk: bool = False
    split_sequence: bool = False
