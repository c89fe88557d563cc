"""Trains a small Dragon Hatchling on the bytes of a text file, saves it, and samples from it.

    python docs/bdh.py train [TEXT ...]     by default on this manual
    python docs/bdh.py sample "A prompt"

The weights have the names and shapes of Pathway's public model, so its `state_dict` loads too.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, layer_norm

import dragonrt.torch

MANUAL = sorted(Path(__file__).parent.glob("*.md"))
VOCABULARY = 256  # tokens are bytes
LAYERS = 6  # which share one set of weights, so that a file does not say how many there are


@dataclass
class State:
    """All that the model keeps of the tokens so far."""

    rho: list[torch.Tensor | None]  # for each layer
    position: int = 0


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int, neurons: int, layers: int = LAYERS) -> None:
        super().__init__()
        self.layers = layers
        self.embed = torch.nn.Embedding(VOCABULARY, width)
        self.encoder = torch.nn.Parameter(torch.empty(heads, width, neurons))
        self.encoder_v = torch.nn.Parameter(torch.empty(heads, width, neurons))
        self.decoder = torch.nn.Parameter(torch.empty(heads * neurons, width))
        self.lm_head = torch.nn.Parameter(torch.empty(width, VOCABULARY))
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.02)

    def forward(
        self, tokens: torch.Tensor, state: State | None = None, dropout: float = 0.0
    ) -> torch.Tensor:
        """The logits [B,T,256] after each of the tokens [B,T]. It moves a state past them."""
        layer = dragonrt.torch.BDHLayer(self.encoder, self.encoder_v, self.decoder)
        x = layer_norm(self.embed(tokens), self.lm_head.shape[:1])
        for i in range(self.layers):
            if state:
                x, state.rho[i] = layer.forward(x, rho=state.rho[i], position=state.position)
            else:
                x = layer.forward(x, dropout=dropout, return_state=False).output
        if state:
            state.position += tokens.shape[1]
        return x @ self.lm_head


def load(path: Path, layers: int = LAYERS) -> Model:
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise almost anything
            raise ValueError(f"{path}: expected weights that torch.save has written") from error
    # torch.compile puts this before the names. Pathway's model also stores rope's frequencies.
    entries = stored.items() if isinstance(stored, dict) else ()
    weights = {str(name).removeprefix("_orig_mod."): x for name, x in entries if torch.is_tensor(x)}
    names = "encoder", "encoder_v", "decoder", "embed.weight", "lm_head"
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"{path}: expected the weights of a Dragon Hatchling, found no {missing}")
    if not all(weights[name].isfinite().all() for name in names):
        raise ValueError(f"{path}: expected finite weights; its training may have diverged")
    try:
        heads, width, neurons = weights["encoder"].shape
        model = Model(width, heads, neurons, layers)
        model.load_state_dict({name: weights[name] for name in names})
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path}: its weights do not fit together: {error}") from error
    return model


def autocast(device: torch.device) -> torch.autocast:
    """bfloat16, wherever the card has tensor cores for it."""
    is_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=is_fast)


def train(
    model: Model, text: bytes, steps: int, batch: int, tokens: int, dropout: float = 0.1
) -> Iterator[float]:
    """Yields the loss of each step."""
    if len(text) < 2:
        raise ValueError(f"expected a text of at least two bytes, got {len(text)}")
    device, data = model.lm_head.device, torch.frombuffer(bytearray(text), dtype=torch.uint8)
    windows = data.unfold(0, min(tokens + 1, len(data)), 1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
    for _ in range(steps):
        rows = windows[torch.randint(len(windows), (batch,))].to(device, torch.int64)
        with autocast(device):
            loss = cross_entropy(model(rows[:, :-1], dropout=dropout).mT, rows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def sample(model: Model, prompt: bytes, count: int, top: int = 3) -> bytes:
    """Each byte after the prompt takes the same time, since the state stands for all before it."""
    if not prompt:
        raise ValueError("expected a prompt of at least one byte")
    device, state, drawn = model.lm_head.device, State([None] * model.layers), []
    tokens = torch.tensor([list(prompt)], device=device)
    for _ in range(count):
        with torch.no_grad(), autocast(device):
            logits, candidates = model(tokens, state)[:, -1].float().topk(top)
        tokens = candidates.gather(1, logits.softmax(1).multinomial(1))
        drawn.append(tokens)
    return bytes(map(int, drawn))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    training, sampling = commands.add_parser("train"), commands.add_parser("sample")
    training.add_argument("text", nargs="*", type=Path, default=MANUAL)
    sizes = {
        "steps": (500, 100),
        "batch": (32, 8),
        "tokens": (512, 64),
        "width": (256, 64),
        "neurons": (2048, 256),
    }
    for name, (gpu, cpu) in sizes.items():
        training.add_argument(f"--{name}", type=positive, default=gpu if on_gpu else cpu)
    sampling.add_argument("prompt", nargs="?", default="The layer ")
    sampling.add_argument("--count", type=positive, default=200)
    for command in training, sampling:
        command.add_argument("--weights", type=Path, default=Path("bdh.pt"))
        command.add_argument("--layers", type=positive, default=LAYERS)
    given, device = parser.parse_args(arguments), "cuda" if on_gpu else "cpu"

    if given.command == "sample":
        prompt = given.prompt.encode()
        text = prompt + sample(load(given.weights, given.layers).to(device), prompt, given.count)
        print(text.decode(errors="replace"))
        return
    if given.weights.exists() or not os.access(f"{given.weights.parent}/", os.W_OK):
        raise ValueError(f"{given.weights}: expected a new file in a writable folder (--weights)")
    text = b"".join(path.read_bytes() for path in given.text)
    model = Model(given.width, 4, given.neurons, given.layers).to(device)
    for step, loss in enumerate(train(model, text, given.steps, given.batch, given.tokens), 1):
        if step % 20 == 0 or step in (1, given.steps):
            print(f"step {step}: loss {loss:.3f}", flush=True)
    with given.weights.open("xb") as file:
        torch.save(model.state_dict(), file)
    print(f"saved {given.weights}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(str(error))
