"""docs/bdh.py learns as plain PyTorch does, and its state stands for the whole prefix."""

import copy
import errno
import os
from pathlib import Path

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


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module.", "_orig_mod.module."])
def test_it_loads_weights_named_as_pathways(tmp_path, prefix):
    weights = new_model().state_dict()
    assert set(weights) == {"encoder", "encoder_v", "decoder", "embed.weight", "lm_head"}
    stored = weights | {"attn.freqs": torch.ones(1, 1, 1, 64)}
    torch.save({prefix + name: x for name, x in stored.items()}, tmp_path / "w.pt")
    assert_identical(bdh.load(tmp_path / "w.pt").state_dict(), weights)


def test_it_trains_saves_and_samples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Żó", encoding="utf-16")
    bdh.main(["train", "short.txt", *TINY])
    bdh.main(["train", "--weights", "manual.pt", *TINY])
    bdh.main(["sample", "Żółw", "--count", "5"])
    printed = capsys.readouterr().out
    assert "step 2: loss" in printed
    assert "saved manual.pt after step 2\nŻółw" in printed
    before = (tmp_path / "bdh.pt").read_bytes()
    with pytest.raises(ValueError, match=r"cannot create bdh\.pt: File exists"):
        bdh.main(["train", *TINY])
    assert (tmp_path / "bdh.pt").read_bytes() == before
    with pytest.raises(ValueError, match=r"cannot create absent/w\.pt: No such file"):
        bdh.main(["train", "--weights", "absent/w.pt", *TINY])
    with pytest.raises(ValueError, match=r"cannot create short\.txt/w\.pt: Not a directory"):
        bdh.main(["train", "--weights", "short.txt/w.pt", *TINY])


def test_sampling_takes_as_many_layers_as_were_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bdh, "sample", lambda model, *_: found.append(model.layers) or b"")
    found = []
    bdh.main(["train", "--layers", "2", *TINY])
    torch.save(new_model().state_dict(), "pathway.pt")
    for options in [], ["--layers", "3"], ["--weights", "pathway.pt"]:
        bdh.main(["sample", *options])
    assert found == [2, 3, 6]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["Żółw ate\nthe 草.\n", "Plain\n", "\x1b[0m±§¤\x01{}|~\n"])
def test_a_text_reads_alike_however_it_was_saved(tmp_path, encoding, newline, text):
    (tmp_path / "t.txt").write_text(text, encoding=encoding, newline=newline)
    assert bdh.read_text(tmp_path / "t.txt") == text.encode()


def test_it_does_not_guess_a_code_page(tmp_path):
    (tmp_path / "t.txt").write_text("Un café", encoding="cp1252")
    with pytest.raises(ValueError, match=r"t\.txt: expected text in UTF-8"):
        bdh.read_text(tmp_path / "t.txt")


def counting(model, steps):
    """Stands for training: it leaves the step's number in the weights."""
    for step in range(1, steps + 1):
        model.lm_head.data.fill_(step)
        yield 0.0


def saved_step(path):
    return bdh.load(path).lm_head[0, 0].item()


def test_an_interrupted_run_keeps_its_last_step(tmp_path):
    model, path = new_model(), tmp_path / "w.pt"

    def losses():
        with pytest.raises(ValueError, match="File exists"):
            bdh.record(model, [], path)  # a second run
        yield from counting(model, 130)
        assert saved_step(path) == 100  # what a killed run would leave
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bdh.record(model, losses(), path)
    assert saved_step(path) == 130


@pytest.mark.parametrize(("good_saves", "kept"), [(0, []), (2, [100])])
def test_a_full_disk_leaves_the_last_whole_save(tmp_path, monkeypatch, good_saves, kept):
    model, write, room = new_model(), Path.write_bytes, [True] * good_saves

    def write_while_there_is_room(path, data):
        write(path, data if room else data[:100])
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room.pop()

    monkeypatch.setattr(Path, "write_bytes", write_while_there_is_room)
    with pytest.raises(OSError, match=r"w\.pt: cannot save the model: No space"):
        bdh.record(model, counting(model, 250), tmp_path / "w.pt")
    assert list(map(saved_step, tmp_path.iterdir())) == kept


def test_files_that_it_cannot_use(tmp_path):
    path, weights = tmp_path / "w.pt", new_model().state_dict()
    torch.save(weights, path)
    for content in b"", b"Jo", b"not weights", path.read_bytes()[:20000]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"w\.pt: expected a file from torch\.save"):
            bdh.load(path)
    for stored, message in (
        ([1], r"found \[\]"),
        ({"model": weights, "step": 3}, r"found \['model', 'step'\]"),
        (weights | {"encoder": torch.ones(2, 3)}, r"\[H,D,N\], got \[2, 3\]"),
        (weights | {0: weights["encoder"], "encoder": [1]}, r"the tensors \['encoder'\]"),
        (weights | {"decoder": torch.ones(3)}, "do not fit"),
        (weights | {"decoder": torch.nan * weights["decoder"]}, "expected finite"),
    ):
        torch.save(stored, path)
        with pytest.raises(ValueError, match=message):
            bdh.load(path)
    with pytest.raises(ValueError, match="a text of at least two bytes"):
        next(bdh.train(new_model(), b"", 1, 1, 8))
