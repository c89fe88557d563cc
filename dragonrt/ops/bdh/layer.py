"""`dragonrt.BDHLayer`."""

from typing import NamedTuple

from dragonrt.ops.bdh.backward import BDH_BACKWARD
from dragonrt.ops.bdh.forward import BDH_FORWARD
from dragonrt.ops.bdh.problem import check_weights, checked_dropout, checked_theta
from dragonrt.ops.gdn.validate import index_array
from dragonrt.reference.bdh import Gradients
from dragonrt.runtime.layout import Array
from dragonrt.runtime.readers import shape_of
from dragonrt.runtime.streams import Stream

WEIGHTS = "encoder", "encoder_v", "decoder"


class BDHResult(NamedTuple):
    output: Array
    rho: Array


class BDHLayer:
    """One layer of Pathway's Dragon Hatchling. LN is a LayerNorm without weights.

        X = relu(x Ex)       a = recurrent_attention(rope(X), x)
        Y = dropout(X * relu(LN(a) Ey))       output = LN(x + LN(sum over heads of Y U))

    It refers to its weights, which may have any float type.

    Args:
        encoder, encoder_v: Ex and Ey, both [H,D,N] with an even N.
        decoder: U, [H*N,D].
        theta: rope turns pair p of the neurons by position * theta^(-2p/N).
    """

    def __init__(
        self, encoder: Array, encoder_v: Array, decoder: Array, *, theta: float = 65536.0
    ) -> None:
        self.weights, self._theta = (encoder, encoder_v, decoder), checked_theta(theta)
        check_weights(*map(shape_of, self.weights, WEIGHTS))

    def forward(
        self,
        x: Array,
        *,
        rho: Array = None,
        position: Array = None,
        dropout: float = 0.0,
        seed: Array = None,
        return_state: bool = True,
        out: Array = None,
        rho_out: Array = None,
        stream: Stream = None,
    ) -> BDHResult:
        """Returns (output, rho), like x and like rho.

        Args:
            x: [B,T,D].
            rho: float32 [B,H,N,D]; zeros by default.
            position: that of the first token: an integer, or one for each row, [B]. It is 0 by
                default, and required beside `rho`.
            dropout: the probability with which an element of Y is dropped.
            seed: an integer, or an array of one. It is required beside a dropout.
            return_state: if false, the final state is not written, and is None.
            out, rho_out: arrays to write to. They may be `x` and `rho`.
            stream: CuPy's current stream by default. The call only enqueues.
        """
        arguments = x, *self.weights, rho, index_array("position", position), seed, out, rho_out
        options = self._theta, checked_dropout(dropout), bool(return_state)
        return BDHResult(*BDH_FORWARD.run(arguments, options, stream)[:2])

    def backward(
        self,
        x: Array,
        grad_output: Array,
        *,
        rho: Array = None,
        position: Array = None,
        dropout: float = 0.0,
        seed: Array = None,
        grad_rho: Array = None,
        stream: Stream = None,
    ) -> Gradients:
        """The gradients of (x, encoder, encoder_v, decoder, rho), each like its array.

        `grad_output` [B,T,D] and `grad_rho` [B,H,N,D], zeros by default, are those of the results.
        The other arguments are the forward call's, which it recomputes.
        """
        inputs = x, *self.weights, rho, index_array("position", position), seed
        arguments = *inputs, grad_output, grad_rho, None, None, None
        return Gradients(
            *BDH_BACKWARD.run(arguments, (self._theta, checked_dropout(dropout)), stream)
        )
