"""Fine-tunes a small Qwen3.5 with random weights on packed documents.

Run it with `python docs/packed_finetuning.py`. It uses a GPU if there is one.
"""

import random

import torch
import transformers

import dragonrt.torch

VOCABULARY = 64


def small_model() -> torch.nn.Module:
    """For a real one, use `transformers.AutoModelForCausalLM.from_pretrained`."""
    config = transformers.Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=48,
    )
    return transformers.Qwen3_5ForCausalLM(config)


def document(draw: random.Random) -> list[int]:
    """It counts up or down, so that no token tells the next without the one before it."""
    first, step = draw.randrange(VOCABULARY), draw.choice([-1, 1])
    return [(first + step * t) % VOCABULARY for t in range(draw.randint(2, 40))]


def fine_tune(device: str, steps: int = 100) -> list[float]:
    """Returns each step's loss."""
    torch.manual_seed(0)
    draw, model = random.Random(0), small_model().to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    # It lays the documents end to end in one row, with positions that start anew in each.
    pack = transformers.DataCollatorWithFlattening()
    losses = []
    with dragonrt.torch.patch_transformers():
        for _ in range(steps):
            batch = pack([{"input_ids": document(draw)} for _ in range(8)])
            batch = {name: x.to(device) for name, x in batch.items()}
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                # Beside a cache, the model's attention would take the row for one document.
                loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


if __name__ == "__main__":
    found = fine_tune("cuda" if torch.cuda.is_available() else "cpu")
    for index in range(0, len(found), 10):
        print(f"step {index:3}: loss {found[index]:.3f}")
