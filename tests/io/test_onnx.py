import json
import warnings

import forms
import pytest
import torch
from helpers import Lambda, labelled, small_cnn
from scipy import special
from torch import nn

import unfooled as uf
from unfooled.cli import main
from unfooled.io.onnx_models import OnnxModel

onnx, ort, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnx2pytorch"))
THREAT = uf.Linf(0.01)


@pytest.fixture(scope="module")
def plain():
    net = small_cnn().cpu()
    x, y = (each.cpu() for each in labelled(net, 70))
    return net, x, y, uf.audit(net, x, y, THREAT, effort="quick")


def exported(function, net, x, path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Lambda(function, net), (x,), path, dynamo=False)
    return path


def run(path, array):
    session = ort.InferenceSession(str(path))
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: array})[0])


@pytest.mark.parametrize("name", [*forms.AS_ONNX, *(name for name in forms.QUANTISED if "ONNX" in name)])
def test_each_export_gets_the_plain_networks_figure(name, plain, tmp_path):
    net, x, y, expected = plain
    with warnings.catch_warnings(action="ignore"):
        model = (forms.AS_ONNX | forms.QUANTISED)[name](net, x, tmp_path)
    report = uf.audit(model, x, y, THREAT, effort="quick")
    assert model.shape == (3, 8, 8)
    assert model.net.twin_is_exact == (name in forms.AS_ONNX)
    assert report.trusted
    assert [each.code for each in report.findings] == ["probabilities"] * ("Keras" in name)
    assert abs(report.robust.sum() - expected.robust.sum()) <= 5 * (name in forms.QUANTISED)
    if "static" in name:  # the judge is onnxruntime, and the twin has the same weights and limits
        assert torch.equal(run(tmp_path / "int8.onnx", report.examples.numpy()).argmax(1), report.predictions)
        torch.testing.assert_close(model.net.twin(x), run(tmp_path / "int8.onnx", x.numpy()), rtol=0, atol=0.15)


def test_bytes_half_precision_and_one_sigmoid(plain, tmp_path):
    net, x, _, _ = plain
    pixels = (x * 255).round().byte()
    path = exported(
        lambda x, net: net(x.permute(0, 3, 1, 2) / 255), net, pixels[:1].permute(0, 2, 3, 1), tmp_path / "a.onnx"
    )
    torch.testing.assert_close(uf.predict(uf.open_model(path), pixels), uf.predict(net, pixels), rtol=0, atol=1e-4)
    half = uf.open_model(exported(lambda x, net: net(x), small_cnn().cpu().half(), x[:3].half(), tmp_path / "b.onnx"))
    sigmoid = uf.open_model(exported(lambda x, net: net(x)[:, 0].sigmoid(), net, x[:2], tmp_path / "c.onnx"))
    assert torch.equal(uf.predict(sigmoid, x).argmax(1).bool(), net(x)[:, 0] > 0)
    for model in uf.open_model(path), half, sigmoid:
        report = uf.audit(model, x, uf.predict(model, x).argmax(1), THREAT, effort="quick")
        assert report.trusted
        assert 0.2 < report.robust_accuracy < 0.9


def test_grey_images_with_no_axis_for_channels(tmp_path):
    net, x = small_cnn(channels=1).cpu(), torch.rand(5, 1, 8, 8)
    model = uf.open_model(exported(lambda x, net: net(x[:, None]), net, x[:1, 0], tmp_path / "net.onnx"))
    assert (model.shape, model.net.twin_is_exact) == ((1, 8, 8), True)
    torch.testing.assert_close(uf.predict(model, x), net(x), rtol=0, atol=1e-4)


def test_a_conversion_that_answers_otherwise_is_not_used(plain, tmp_path, monkeypatch):
    net, x, y, _ = plain
    path = exported(lambda x, net: net(x), net, x[:1], tmp_path / "net.onnx")
    monkeypatch.setattr("onnx2pytorch.ConvertModel", lambda _: small_cnn(seed=5).cpu())
    model = uf.open_model(path)
    torch.testing.assert_close(uf.predict(model, x), net(x), rtol=0, atol=1e-4)
    with pytest.raises(uf.InputError, match="conversion failed: its answers differ"):
        uf.attacks.PGD()(model, x, y, THREAT)
    report = uf.audit(model, x[:20], y[:20], THREAT, effort="quick", queries=200)
    assert not report.trusted
    assert "conversion failed" in report.findings[0].message
    assert uf.audit(model, x[:20], y[:20], THREAT, effort="quick", via=net).trusted


def test_bad_files_and_sizes_are_refused_by_name(plain, tmp_path):
    net, x, _, _ = plain
    good = exported(lambda x, net: net(x), net, x[:1], tmp_path / "good.onnx")
    for content in b"", b"<html>", good.read_bytes()[:-500]:
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(uf.InputError, match=r"bad\.onnx can't be read as an ONNX model"):
            uf.open_model(tmp_path / "bad.onnx")
    with pytest.raises(uf.InputError, match="4 axes"):
        uf.open_model(exported(lambda x, net: net(x), nn.Linear(3, 2), torch.rand(1, 3), tmp_path / "flat.onnx"))
    with pytest.raises(uf.InputError, match=r"onnxruntime failed on images of shape \(1, 3, 9, 9\)"):
        uf.predict(uf.open_model(good), torch.rand(2, 3, 9, 9))


def test_a_defence_around_a_file_is_saved_and_other_weights_are_refused(plain, tmp_path):
    net, x, _, _ = plain
    first, second = (
        exported(lambda x, n: n(x), n, x[:1], tmp_path / f"{id(n)}.onnx") for n in (net, small_cnn(seed=1).cpu())
    )
    uf.save(defended := uf.defenses.BitDepth(uf.open_model(first), 3), tmp_path / "defended.safetensors")
    again = uf.open_model(first, weights=tmp_path / "defended.safetensors")
    assert torch.equal(uf.predict(again, x), uf.predict(defended, x))
    with pytest.raises(uf.InputError, match="has its own weights"):
        uf.open_model(second, weights=tmp_path / "defended.safetensors")


@pytest.mark.parametrize("defend", [lambda net: net, uf.defenses.MedianFilter, uf.defenses.BitDepth])
def test_an_export_gives_the_models_answers_in_onnxruntime(defend, tmp_path):
    net = uf.feedback.convert(uf.models.build("cnn", shape=(3, 8, 8), classes=3, width=4), "sign")
    net.class_names, x = ("a", "b", "ç"), torch.rand(5, 3, 8, 8)
    uf.export(model := defend(net), tmp_path / "net.onnx")
    torch.testing.assert_close(run(tmp_path / "net.onnx", x.numpy()), uf.predict(model, x), rtol=0, atol=1e-5)
    assert uf.open_model(tmp_path / "net.onnx").class_names == ("a", "b", "ç")
    assert net.training


@pytest.mark.parametrize(
    ("defend", "message"),
    [
        (uf.defenses.JPEG, "The defence JPEG can't be exported"),
        (uf.defenses.RandomResize, "RandomResize .* draws random numbers"),
        (lambda net: Lambda(lambda x, net: net(torch.from_numpy(special.erf(x.numpy()))), net), "The model can't be"),
    ],
)
def test_what_onnx_cannot_hold_is_refused(defend, message, plain, tmp_path):
    with pytest.raises(uf.InputError, match=message):
        uf.export(defend(plain[0]), tmp_path / "net.onnx", shape=(3, 8, 8))
    assert not list(tmp_path.iterdir())


def test_the_commands_export_a_checkpoint_and_audit_the_file(checkpoint, tmp_path, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, arguments)))
        return capsys.readouterr().out

    command("export", checkpoint, "--out", path := tmp_path / "net.onnx")
    options = "--data", "mnist-5k", "--limit", 40, "--eps", 0.1, "--json", "--effort", "quick"
    found, expected = (json.loads(command("audit", model, *options)) for model in (path, checkpoint))
    assert (found["robust_accuracy"], found["trusted"]) == (expected["robust_accuracy"], True)
    assert isinstance(uf.open_model(path).net, OnnxModel)
