"""Trains a small Dragon Hatchling on the bytes of a text file, saves it, and samples from it.

    python docs/bdh.py train [TEXT ...]     by default on this manual
    python docs/bdh.py sample "A prompt"

The weights have the names and shapes of Pathway's public model, so its `state_dict` loads too.
"""

import argparse
import io
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import torch
from torch.nn.functional import cross_entropy, layer_norm

import dragonrt.torch

MANUAL = sorted(Path(__file__).parent.glob("*.md"))
VOCABULARY = 256  # tokens are bytes
LAYERS = 6  # as in Pathway's model. They share one set of weights, which do not tell their number.
STEPS_BETWEEN_PRINTS, STEPS_BETWEEN_SAVES = 20, 100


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


def read_text(path: Path) -> bytes:
    """In UTF-8 and with line feeds, as prompts and samples are."""
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16"]).best()
    if text is None:
        raise ValueError(f"{path}: expected text in UTF-8 or UTF-16; save it as UTF-8")
    return io.StringIO(str(text), newline=None).read().encode()


def save(model: Model, path: Path) -> None:
    """If it fails, the file keeps what it had."""
    content, partial = io.BytesIO(), path.with_name(f".{path.name}.partial")
    torch.save(model.state_dict() | {"layers": torch.tensor(model.layers)}, content)
    try:
        partial.write_bytes(content.getbuffer())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"{path}: cannot save the model: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path, layers: int | None = None) -> Model:
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise almost anything
            raise ValueError(
                f"{path}: expected a file from torch.save(model.state_dict())"
            ) from error
    # torch.compile and DistributedDataParallel put these before the names.
    weights = {
        str(name).replace("_orig_mod.", "").removeprefix("module."): x
        for name, x in (stored.items() if isinstance(stored, dict) else ())
    }
    # Pathway's model also stores rope's frequencies, which are left out.
    names = "encoder", "encoder_v", "decoder", "embed.weight", "lm_head"
    if missing := [name for name in names if not torch.is_tensor(weights.get(name))]:
        raise ValueError(f"{path}: expected the tensors {missing}, found {list(weights)[:10]}")
    if not all(weights[name].isfinite().all() for name in names):
        raise ValueError(f"{path}: expected finite weights; its training may have diverged")
    if len(shape := list(weights["encoder"].shape)) != 3:
        raise ValueError(f"{path}: expected an encoder of shape [H,D,N], got {shape}")
    heads, width, neurons = shape
    model = Model(width, heads, neurons, layers or int(weights.get("layers", LAYERS)))
    try:
        model.load_state_dict({name: weights[name] for name in names})
    except RuntimeError as error:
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


def record(model: Model, losses: Iterable[float], path: Path) -> None:
    """Prints the losses and saves the model as it learns, and once more however that ends."""
    try:
        path.touch(exist_ok=False)  # claims the name, so that no other run can take it meanwhile
    except OSError as error:
        raise ValueError(f"--weights: cannot create {path}: {error.strerror}") from None
    step = 0
    try:
        for step, loss in enumerate(losses, 1):
            if step == 1 or step % STEPS_BETWEEN_PRINTS == 0:
                print(f"step {step}: loss {loss:.3f}", flush=True)
            if step == 1 or step % STEPS_BETWEEN_SAVES == 0:
                save(model, path)
    finally:
        if path.exists() and not path.stat().st_size:  # not even the first step was saved
            path.unlink()
        else:
            save(model, path)
            if step > 1 and step % STEPS_BETWEEN_PRINTS:
                print(f"step {step}: loss {loss:.3f}")
            print(f"saved {path} after step {step}")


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
    training.add_argument("--layers", type=positive, default=LAYERS)
    sampling.add_argument("--layers", type=positive, help="by default, as many as were trained")
    for command in training, sampling:
        command.add_argument("--weights", type=Path, default=Path("bdh.pt"))
    given, device = parser.parse_args(arguments), "cuda" if on_gpu else "cpu"

    if given.command == "sample":
        prompt = given.prompt.encode()
        text = prompt + sample(load(given.weights, given.layers).to(device), prompt, given.count)
        print(text.decode(errors="replace"))
    else:
        text = b"".join(map(read_text, given.text))
        model = Model(given.width, 4, given.neurons, given.layers).to(device)
        record(model, train(model, text, given.steps, given.batch, given.tokens), given.weights)


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack characters of a sample
        sys.stdout.reconfigure(errors="replace")
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
