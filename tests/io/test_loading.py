"""Models by name, and weights as other programs save them."""

import os
import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from helpers import Lambda, labelled, small_cnn
from torch import nn

import unfooled as uf

SOURCE = """
from types import SimpleNamespace
from helpers import Lambda, small_cnn
from neighbour import SEED

def build():
    return small_cnn(seed=SEED).train()

def hugging():
    net = Lambda(lambda x, net: SimpleNamespace(logits=net(x)), small_cnn())
    net.config = SimpleNamespace(id2label={1: "b", 0: "a", 2: "c", 3: "d"})
    return net

def broken():
    return 1 / 0

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "neighbour.py").write_text("SEED = 7")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def same(model, expected):
    x = labelled(small_cnn())[0]
    torch.testing.assert_close(uf.predict(model, x), uf.predict(expected, x))


@pytest.mark.parametrize("name", ["mine.py:build", "mine:build"])
def test_a_function_builds_it(name):
    same(uf.open_model(name), small_cnn(seed=7))


def test_normalisation_is_applied_and_saved():
    model = uf.open_model("mine.py:build", mean=[0.4, 0.5, 0.6], std=[0.2])
    mean = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)
    expected = Lambda(lambda x, net: net((x - mean.to(x)) / 0.2), small_cnn(seed=7))
    same(model, expected)
    uf.save(model, "kept.safetensors")
    same(uf.open_model("mine.py:build", weights="kept.safetensors"), expected)
    same(uf.open_model("mine.py:build", weights="kept.safetensors", mean=[0.4, 0.5, 0.6], std=[0.2]), expected)
    with pytest.raises(uf.InputError, match="its own normalisation"):
        uf.open_model("mine.py:build", weights="kept.safetensors", mean=[0.1])


def test_outputs_with_logits_and_their_class_names():
    same(model := uf.open_model("mine.py:hugging"), small_cnn())
    assert model.class_names == ("a", "b", "c", "d")
    same(Lambda(lambda x, net: {"logits": net(x)}, small_cnn()), small_cnn())


@pytest.mark.parametrize(
    "save",
    [
        lambda net: torch.save(net.state_dict(), "w.pt"),
        lambda net: torch.save(nn.DataParallel(net).state_dict(), "w.pt"),
        lambda net: torch.save({"epoch": 3, "state_dict": nn.DataParallel(net).state_dict()}, "w.pt"),
        lambda net: torch.save({"model": {k: v for k, v in net.state_dict().items() if "tracked" not in k}}, "w.pt"),
        lambda net: safetensors.torch.save_file(nn.DataParallel(net).state_dict(), "w.pt"),
    ],
)
def test_weights_as_people_save_them(save):
    save(small_cnn(seed=2))
    same(uf.open_model("mine.py:build", weights="w.pt"), small_cnn(seed=2))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_weights_that_cannot_be_used_are_named_and_never_run(tmp_path):
    torch.save(small_cnn(classes=5).state_dict(), "other.pt")
    torch.save({"state_dict": Trap()}, "trap.pt")
    torch.save({"epoch": 3}, "empty.pt")
    torch.save({"state_dict": Trap()}, "old.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "page.pt").write_text("<html>Not found</html>")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "other.pt").read_bytes()[:-40])
    messages = {"other": r"another shape \(5.weight", "trap": "Python objects", "empty": "It has: epoch"}
    messages |= {"page": "page.pt is cut off", "cut": "cut.pt is cut off", "old": "before version 1.6"}
    for name, message in messages.items():
        with pytest.raises(uf.InputError, match=message):
            uf.open_model("mine.py:build", weights=f"{name}.pt")
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(uf.InputError, match=r"file.py:function --weights other.pt"):
        uf.open_model("other.pt")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mine.py", {}, "mine.py:build"),
        ("mine.py:bild", {}, "no 'bild'. It has: build, hugging"),
        ("mine.py:broken", {}, "at line 15 with ZeroDivisionError"),
        ("mine.py:nothing", {}, "not NoneType"),
        ("yours.py:build", {}, "no file yours.py"),
        ("yours.models:build", {}, "No module named 'yours'"),
        ("mine.py:build", {"mean": [125.3], "std": [63]}, "Divide them by 255"),
        ("mine.py:build", {"std": [0]}, "std must"),
    ],
)
def test_a_mistake_is_named(name, settings, message):
    with pytest.raises(uf.InputError, match=message):
        uf.open_model(name, **settings)


def test_timm_brings_its_own_size_normalisation_and_names():
    timm = pytest.importorskip("timm")
    torch.save((net := timm.create_model("resnet10t")).state_dict(), "w.pt")
    model, x = uf.open_model("timm:resnet10t", weights="w.pt"), torch.rand(2, 3, 64, 64)
    config = SimpleNamespace(**net.pretrained_cfg)
    torch.testing.assert_close(model(x), net.eval()(uf.models.Normalize(config.mean, config.std)(x)))
    assert (model.shape, model.crop, model.class_names[0]) == (config.input_size, config.crop_pct, "tench")
    assert uf.data.classes.Matching.of(model, 1000).indices(["n02123045", "Tabby_Cat", "tinca tinca"]) == [281, 281, 0]


def test_a_lack_of_memory_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    (tmp_path / "large.py").write_text("def build():\n    raise MemoryError")
    with pytest.raises(MemoryError):
        uf.open_model("large.py:build")
    torch.save(small_cnn().state_dict(), "weights.pt")
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate"):
        uf.load("weights.pt", model=small_cnn())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(width): ...", "argument: 'width'"),
        ("def build():\n    raise SystemExit(4)", "line 2 with SystemExit"),
    ],
)
def test_a_function_that_cannot_be_called_is_named(tmp_path, source, message):
    (tmp_path / "other.py").write_text(source)
    with pytest.raises(uf.InputError, match=message):
        uf.open_model("other.py:build")
