"""docs/bdh.py learns as plain PyTorch does, and its state stands for the whole prefix."""

import copy

import pytest
import torch

from bench import plain_bdh
from docs import bdh
from tests.torch.cases import assert_identical, error

TEXT = bdh.MANUAL[0].read_bytes()
TINY = ["--steps", "2", "--batch", "2", "--tokens", "8", "--width", "32", "--neurons", "32"]


class PlainModel(bdh.Model):
    def forward(self, tokens, dropout):
        tables = plain_bdh.rope_tables(tokens.shape[1], self.encoder.shape[2], tokens.device)
        x = plain_bdh.norm(self.embed(tokens))
        for _ in range(self.layers):
            x = plain_bdh.layer(x, self.encoder, self.encoder_v, self.decoder, tables, dropout)
        return x @ self.lm_head


def new_model(place="cpu", kind=bdh.Model):
    torch.manual_seed(0)
    return kind(32, 2, 64, layers=2).to(place)


def test_the_loss_falls_as_in_plain_pytorch(place):
    ours, theirs = (
        torch.tensor(list(bdh.train(new_model(place, kind), TEXT, 60, 8, 32, dropout=0)))
        for kind in (bdh.Model, PlainModel)
    )
    assert ours[-5:].mean() < 0.75 * ours[0]
    torch.testing.assert_close(ours, theirs, rtol=2e-2 if place == "cuda" else 2e-3, atol=0)


@torch.no_grad()
def test_the_state_gives_the_logits_of_the_whole_prefix(place):
    model, tokens = new_model(place), torch.tensor([list(TEXT[:30])], device=place)
    state = bdh.State([None, None])
    model(tokens[:, :20], state)
    lost = copy.deepcopy(state)
    lost.position = 0
    found = torch.cat([model(tokens[:, [t]], state) for t in range(20, 30)], 1)
    expected = model(tokens)[:, 20:]
    assert error(found, expected) < 1e-4
    assert error(model(tokens[:, 20:], lost), expected) > 1e-2


@torch.no_grad()
def test_greedy_sampling_equals_recomputing_the_prefix():
    model, text = new_model(), b"The "
    for _ in range(20):
        text += bytes([model(torch.tensor([list(text)]))[0, -1].argmax()])
    assert b"The " + bdh.sample(model, b"The ", 20, top=1) == text


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
def test_it_loads_weights_named_as_pathways(tmp_path, prefix):
    weights = new_model().state_dict()
    assert set(weights) == {"encoder", "encoder_v", "decoder", "embed.weight", "lm_head"}
    stored = weights | {"attn.freqs": torch.ones(1, 1, 1, 64)}
    torch.save({prefix + name: x for name, x in stored.items()}, tmp_path / "w.pt")
    assert_identical(bdh.load(tmp_path / "w.pt").state_dict(), weights)


def test_it_trains_on_any_bytes_saves_and_samples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Żó", encoding="utf-16")
    bdh.main(["train", "short.txt", *TINY])
    bdh.main(["train", "--weights", "manual.pt", *TINY])
    bdh.main(["sample", "Żółw", "--count", "5"])
    assert "saved manual.pt\nŻółw" in capsys.readouterr().out
    before = (tmp_path / "bdh.pt").read_bytes()
    with pytest.raises(ValueError, match=r"bdh\.pt: expected a new file"):
        bdh.main(["train", *TINY])
    assert (tmp_path / "bdh.pt").read_bytes() == before
    with pytest.raises(ValueError, match="in a writable folder"):
        bdh.main(["train", "--weights", "short.txt/w.pt", *TINY])


def test_files_that_it_cannot_use(tmp_path):
    path, weights = tmp_path / "w.pt", new_model().state_dict()
    torch.save(weights, path)
    for content in b"", b"Jo", b"not weights", path.read_bytes()[:20000]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"w\.pt: expected weights that torch\.save"):
            bdh.load(path)
    for stored, message in (
        ([1], "found no"),
        (weights | {0: weights["encoder"], "encoder": [1]}, r"found no \['encoder'\]"),
        (weights | {"decoder": torch.ones(3)}, "do not fit"),
        (weights | {"decoder": torch.nan * weights["decoder"]}, "expected finite"),
    ):
        torch.save(stored, path)
        with pytest.raises(ValueError, match=message):
            bdh.load(path)
    with pytest.raises(ValueError, match="a text of at least two bytes"):
        next(bdh.train(new_model(), b"", 1, 1, 8))
