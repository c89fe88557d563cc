"""The gated delta rule on several ranks, in two ways. Each rank checks its share against the whole.

Run it with `torchrun --standalone --nproc-per-node 2 docs/two_ranks.py`.
"""

import os

import torch
import torch.distributed as dist

import dragonrt.torch

Tensors = list[torch.Tensor]  # q, k, v, g and beta, or their gradients


def by_heads(inputs: Tensors, grad_output: torch.Tensor) -> Tensors:
    """The output and the gradients of this rank's heads. Heads never meet, so nothing is sent."""
    output, _ = dragonrt.torch.gated_delta_rule(*inputs, normalize_qk=True, return_state=False)
    return [output, *torch.autograd.grad(output, inputs, grad_output)]


def by_tokens(inputs: Tensors, grad_output: torch.Tensor) -> Tensors:
    """The same for this rank's tokens. All ranks compute at once."""
    output, _ = dragonrt.torch.gated_delta_rule(*inputs, normalize_qk=True, group=dist.group.WORLD)
    return [output, *torch.autograd.grad(output, inputs, grad_output)]


def share(x: torch.Tensor, axis: int) -> torch.Tensor:
    return x.detach().tensor_split(dist.get_world_size(), axis)[dist.get_rank()]


def worst_errors(device: str, tokens: int = 1000) -> dict[str, float]:
    """Of each way, over this rank's output and gradients, against one call on everything."""
    torch.manual_seed(0)  # every rank draws the same
    key_heads = 2 * dist.get_world_size()
    q, k = torch.randn(2, 1, tokens, key_heads, 32, device=device)
    v, grad_output = torch.randn(2, 1, tokens, 2 * key_heads, 48, device=device)
    decay, beta = torch.rand(2, 1, tokens, 2 * key_heads, device=device)
    inputs = [x.requires_grad_() for x in (q, k, v, -0.05 * decay, beta)]
    whole = by_heads(inputs, grad_output)

    errors = {}
    for way, axis in ((by_heads, 2), (by_tokens, 1)):
        found = way([share(x, axis).requires_grad_() for x in inputs], share(grad_output, axis))
        pairs = zip(found, (share(x, axis) for x in whole), strict=True)
        each = torch.stack([(x.detach() - y).norm() / y.norm() for x, y in pairs])
        errors[way.__name__] = float(each.max())
    return errors


def main() -> None:
    cards = torch.cuda.device_count()
    if cards:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % cards)
    # NCCL wants a card for each rank.
    dist.init_process_group("nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    print(f"rank {dist.get_rank()}: {worst_errors('cuda' if cards else 'cpu')}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
