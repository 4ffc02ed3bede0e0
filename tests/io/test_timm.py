"""timm's models get timm's own pixels, names and weights."""

import argparse
import json
import statistics

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import unfooled as uf

timm = pytest.importorskip("timm")
CONFIGURATIONS = [
    ("center", "bicubic", 0.875, (64, 64)),
    ("center", "bilinear", 0.95, (64, 64)),
    ("center", "nearest", 1.15, (64, 64)),
    ("center", "lanczos", 0.9, (48, 80)),
    ("squash", "bicubic", 1.0, (64, 64)),
    ("squash", "bilinear", 0.9, (80, 48)),
    ("squash", "box", 1.15, (64, 64)),
    ("border", "bicubic", 1.0, (64, 64)),
    ("border", "bilinear", 0.9, (48, 80)),
    ("border", "hamming", 1.1, (64, 64)),
]


def saved(folder, classes=2, **configuration):
    """The name of a model in `folder`, as timm saves it for the hub."""
    net = timm.create_model("test_resnet", num_classes=classes)
    safetensors.torch.save_file(net.state_dict(), folder / "model.safetensors")
    described = net.pretrained_cfg | {"num_classes": classes} | configuration
    content = {"architecture": "test_resnet", "num_classes": classes, "pretrained_cfg": described}
    (folder / "config.json").write_text(json.dumps(content))
    return f"local-dir:{folder}"


@pytest.mark.parametrize(("mode", "interpolation", "share", "sides"), CONFIGURATIONS)
def test_the_model_sees_timms_own_pixels(tmp_path, mode, interpolation, share, sides):
    name = saved(tmp_path, crop_mode=mode, interpolation=interpolation, crop_pct=share, input_size=(3, *sides))
    configuration = timm.data.resolve_model_data_config(net := timm.create_model(name, pretrained=True).eval())
    paths = [tmp_path / "photos/0/wide.jpg", tmp_path / "photos/1/tall.png"]
    for path, size in zip(paths, [(500, 731), (57, 40)], strict=True):
        path.parent.mkdir(parents=True)
        Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)).save(path)
    transform = timm.data.create_transform(**configuration)
    expected = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    uf.save(model := uf.open_model(f"timm:{name}"), tmp_path / "kept")
    for each in model, uf.open_model(f"timm:{name}", weights=tmp_path / "kept"):
        for images in uf.data.read(tmp_path / "photos", each).split().images, uf.data.read_files(paths, each)[0] / 255:
            torch.testing.assert_close(each.normalize(images), expected)
            torch.testing.assert_close(each(images), net(expected))


@pytest.mark.parametrize("names", [["dog", "cat"], {"1": "cat", "0": "dog"}])
def test_label_names_as_a_list_or_a_dict(tmp_path, names):
    assert uf.open_model(f"timm:{saved(tmp_path, label_names=names)}").class_names == ("dog", "cat")


def test_a_model_with_no_head_is_refused_until_it_gets_one(tmp_path):
    with pytest.raises(uf.InputError, match=r"no classifier head.*unfooled train"):
        uf.open_model(name := f"timm:{saved(tmp_path, 0)}")
    assert uf.open_model(name, classes=["a", "b"])(torch.rand(1, 3, 32, 32)).shape == (1, 2)


def test_a_training_checkpoint_gives_the_weights_that_timm_would_load(tmp_path):
    last, average = (timm.create_model("test_resnet", num_classes=3).state_dict() for _ in range(2))
    checkpoint = {"epoch": 3, "state_dict": last, "state_dict_ema": average, "args": argparse.Namespace(lr=0.1)}
    torch.save(checkpoint, path := tmp_path / "model_best.pth.tar")
    model = uf.open_model("timm:test_resnet", weights=path)
    torch.testing.assert_close(model.net.state_dict(), timm.models.load_state_dict(str(path)))
    assert model.weights_used.endswith("(state_dict_ema)")


def test_imagenets_two_cardigans_are_two_classes(tmp_path):
    torch.save(timm.create_model("resnet10t").state_dict(), tmp_path / "w.pt")
    model = uf.open_model("timm:resnet10t", weights=tmp_path / "w.pt")
    assert uf.data.classes.Matching.of(model, 1000).indices(["Cardigan", "cardigan"]) == [264, 474]


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_transformers_and_convnext_learn_by_a_feedback_rule(name):
    torch.manual_seed(0)
    net, x = timm.create_model(name, num_classes=3).eval(), torch.rand(2, 3, 160, 160)
    expected = net(x)
    torch.testing.assert_close(uf.feedback.convert(net, "sign").train()(x), expected)
    assert 1 < statistics.median(uf.feedback.alignment(net, x, [0, 1]).angles.values()) < 70


def test_a_transformer_takes_another_size_with_the_same_weights(tmp_path):
    net = timm.create_model("test_vit").eval()
    torch.save(net.state_dict(), tmp_path / "vit.pt")
    model, x = uf.open_model("timm:test_vit", weights=tmp_path / "vit.pt"), torch.rand(2, 3, 160, 160)
    torch.testing.assert_close(model.net(x), net(x))
    assert model(x[:, :, :64, :64]).shape == (2, 1000)
