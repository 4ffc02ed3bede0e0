import json
import os

import pytest
import safetensors.torch
import torch
from helpers import small_cnn

import unfooled as uf


@pytest.mark.parametrize("rule", [None, *uf.feedback.RULES])
@pytest.mark.parametrize("name", ["cnn", "table1-mnist", "table1-cifar", "resnet18"])
def test_a_network_comes_back_whole(tmp_path, name, rule):
    net = uf.models.build(name, shape=(3, 24, 28), classes=3, **({"width": 4} if name == "resnet18" else {}))
    if rule:
        uf.feedback.convert(net, rule, seed=5)
    uf.save(net, tmp_path / "net.safetensors", class_names=["a", "<b>", "é"])
    state = torch.get_rng_state()
    loaded = uf.load(tmp_path / "net.safetensors")
    assert torch.equal(state, torch.get_rng_state())
    assert (loaded.class_names, uf.feedback.rule_of(loaded), loaded.training) == (("a", "<b>", "é"), rule, False)
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=0)
    x = torch.rand(2, 3, 24, 28)
    assert torch.equal(loaded(x), net.eval()(x))
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_a_users_network_is_filled_and_never_imported(tmp_path):
    path, net = tmp_path / "mine.safetensors", uf.feedback.convert(small_cnn())
    uf.save(net, path)
    with pytest.raises(uf.InputError, match=r"model=MyNet\(\)"):
        uf.load(path)
    torch.testing.assert_close(uf.load(path, model=small_cnn(seed=1)).state_dict(), net.state_dict())
    with pytest.raises(uf.InputError, match=r"another shape \(5.weight"):
        uf.load(path, model=small_cnn(classes=5))


@pytest.mark.parametrize("damage", [lambda good: good[:-9], lambda good: b"<html>Not found</html>", lambda good: b""])
def test_a_damaged_file_is_named(tmp_path, checkpoint, damage):
    (path := tmp_path / "bad.safetensors").write_bytes(damage(checkpoint.read_bytes()))
    with pytest.raises(uf.InputError, match=r"bad\.safetensors is cut off"):
        uf.load(path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"architecture": "os.system"}, "Unknown model"),
        ({"architecture": "cnn", "settings": {"width": 10**6}}, "don't fit"),
        ({"architecture": "cnn", "settings": "x"}, "damaged"),
    ],
)
def test_a_strange_header_is_refused(tmp_path, header, message):
    safetensors.torch.save_file({"w": torch.zeros(1)}, tmp_path / "x", {"unfooled": json.dumps(header)})
    with pytest.raises(uf.InputError, match=message):
        uf.load(tmp_path / "x")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "net.safetensors").write_bytes(b"old")

    def full(_):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        uf.save(small_cnn(), path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]
