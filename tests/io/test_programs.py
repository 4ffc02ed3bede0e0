import os
import warnings

import pytest
import torch
from helpers import labelled, small_cnn
from torch.jit._freeze import freeze
from torch.jit._trace import trace

import unfooled as uf


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("programs"), small_cnn().cpu()
    x = labelled(net)[0].cpu()
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(net, (x[:2],)), folder / "net.pt2")
        freeze(trace(net, x)).save(folder / "net.pt")
    return {"pt2": folder / "net.pt2", "torchscript": folder / "net.pt"}, x, net(x)


@pytest.mark.parametrize("prefix", ["pt2", "torchscript"])
def test_a_program_is_opened_only_with_its_prefix(prefix, files, monkeypatch, tmp_path):
    paths, x, expected = files
    path, other = paths[prefix], next(name for name in paths if name != prefix)
    torch.testing.assert_close(uf.predict(uf.open_model(f"{prefix}:{path}"), x), expected)
    (cut := tmp_path / path.name).write_bytes(path.read_bytes()[:-200])
    with pytest.raises(uf.InputError, match="cut off"):
        uf.open_model(f"{prefix}:{cut}")
    for module in torch.export, torch.jit._serialization:
        monkeypatch.setattr(module, "load", os.abort)
    for name in path, f"{other}:{path}":
        with pytest.raises(uf.InputError, match=f"[Nn]ame it (as )?{prefix}:"):
            uf.open_model(name)
    with pytest.raises(uf.InputError):
        uf.load(path, model=small_cnn())


def test_an_exported_program_tells_its_size_and_cannot_be_trained(files):
    model = uf.open_model(f"pt2:{files[0]['pt2']}")
    assert model.shape == (3, 8, 8)
    with pytest.raises(uf.InputError, match="Train its original"):
        uf.train(model, (files[1], files[2].argmax(1)))
