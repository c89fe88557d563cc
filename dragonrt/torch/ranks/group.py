"""All that is asked of `torch.distributed`."""

import torch
import torch.distributed as dist

_CPU = torch.device("cpu")


class Group:
    """Its errors are those that cannot be told to the other ranks."""

    def __init__(self, group: "dist.ProcessGroup", first_argument: object) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group: expected a torch.distributed process group that this rank is in, got "
                + type(group).__name__
            )
        card = first_argument.device if isinstance(first_argument, torch.Tensor) else _CPU
        if card.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "group: expected None during graph capture, since ranks wait on the host"
            )
        self._group, self.rank, self.size = group, group.rank(), group.size()
        # The tensors' card need not be the current one.
        self._card = card if card.type == "cuda" else torch.device("cuda")
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's x, [ranks,...], on x's device."""
        # Gloo sends from the host in any case, and may be built without CUDA.
        on_host = "cpu" in self._backends and (
            x.is_cpu or self._backends.get("cuda", "gloo") == "gloo"
        )
        sent = x.to(_CPU if on_host else self._card).contiguous()
        received = sent.new_empty(self.size, *x.shape)
        if x.numel():
            dist.all_gather(list(received), sent, self._group)
        return received.to(x.device)
