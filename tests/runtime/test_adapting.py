"""One network gives the same results in every form in which it may come."""

import warnings

import forms
import numpy as np
import pytest
import torch
from helpers import DEVICE, Lambda, Linear, labelled, small_cnn, snapshot
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import unfooled as uf
from unfooled.runtime.adapting import adapt
from unfooled.runtime.fixed_batches import AnyBatch

THREAT = uf.Linf(0.01)
ON_THE_HOST = "a function of NumPy arrays", "a .pt2 file for single images", "a TorchScript file"


@pytest.fixture(scope="module")
def plain():
    net = small_cnn()
    net[2] = nn.SiLU().eval()
    x, y = labelled(net, 37)
    return net, x, y, uf.audit(net, x, y, THREAT, effort="quick")


@pytest.mark.parametrize("name", forms.IN_PYTORCH)
def test_each_form_gets_the_plain_networks_figure_with_no_false_finding(name, plain, tmp_path):
    net, x, y, expected = plain
    if DEVICE != "cpu" and name in ON_THE_HOST:
        pytest.skip("this form is made for the CPU")
    before = snapshot(net)
    with warnings.catch_warnings(action="ignore"):
        model = forms.IN_PYTORCH[name](net, x, tmp_path)
    coarse, in_numpy = "16" in name or "autocast" in name, "NumPy" in name
    torch.testing.assert_close(uf.predict(model, x), uf.predict(net, x), rtol=0, atol=0.2 if coarse else 1e-2)
    assert uf.predict(model, x[:1]).shape == (1, 4)
    report = uf.audit(model, x, y, THREAT, effort="quick")
    assert 5 < expected.robust.sum() < 32
    assert (report.robust != expected.robust).sum() <= coarse
    assert report.trusted
    assert [each.code for each in report.findings] == ["no-gradient"] * in_numpy
    if not in_numpy:
        found, wanted = (uf.attacks.PGD(5)(each, x, y, THREAT).success for each in (model, net))
        assert (found != wanted).sum() <= 2 * coarse
    assert snapshot(net) == before


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("kind", ["logit", "weak logit", "sigmoid", "saturated sigmoid"])
def test_one_logit_or_one_probability_is_two_classes(kind, shape):
    case = Linear()
    threat, factor = (
        uf.Linf(float(case.distance(uf.Linf).quantile(0.5))),
        {"weak logit": 1e-3, "saturated sigmoid": 300},
    )

    def single(x, net):
        z = factor.get(kind, 10) * net(x).diff(dim=1).view(shape)
        return z.sigmoid() if "sigmoid" in kind else z

    model = Lambda(single, case.model)
    assert torch.equal(uf.predict(model, case.x).argmax(1), case.y)
    assert (uf.predict(model, case.x[case.y == 1]).argmax(1) == 1).all()  # here no logit is below 0
    report = uf.audit(model, case.x, case.y, threat, effort="quick")
    assert torch.equal(report.robust.bool(), case.distance(uf.Linf).cpu() > threat.eps)
    assert report.trusted
    assert "sigmoid" in kind or not report.findings


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor, list, lambda labels: np.asarray(labels, float)])
def test_labels_are_one_hot_scores(wrap, plain):
    net, x, y, _ = plain

    def labels_of(array):
        assert isinstance(array, np.ndarray)
        return wrap(uf.predict(net, array).argmax(1).tolist())

    scores = uf.predict(labels_of, x)
    assert torch.equal(scores.argmax(1), y)
    assert scores.sum() == len(x)
    result = uf.attacks.RayS(100)(labels_of, x, y, uf.Linf())
    assert result.success.all()
    assert torch.equal(uf.predict(net, result.examples).argmax(1), result.predictions)


@pytest.mark.parametrize(
    "output",
    [
        lambda z: (z.argmax(1), z),
        lambda z: [z.softmax(1), z],
        lambda z: {"features": z.repeat(1, 2), "logits": z},
        lambda z: z.tolist(),
        lambda z: list(z.cpu().numpy()),
        lambda z: [z.cpu().numpy()],
        lambda z: (None, z.sum(), z[:, None]),
    ],
)
def test_the_scores_are_found_where_only_one_reading_fits(output, plain):
    net, x, _, _ = plain
    for images in x, x[:1], x[:2]:
        found = uf.predict(Lambda(lambda x, net: output(net(x)), net), images)
        torch.testing.assert_close(found.float(), uf.predict(net, images))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: (x.mean((2, 3)), x.flatten(1)), "several parts"),
        (lambda x: (x.mean((1, 2, 3)), x.flatten(1)), "several parts"),
        (lambda x: x, r"shape \(\d+, 3, 8, 8\), and that has none"),
        (lambda x: ["cat"] * len(x), "list of a str"),
        (lambda x: np.full(len(x), -1), "whole numbers from 0"),
        (lambda x: x.missing, "on arrays, with AttributeError"),
        (nn.Linear, "not the class Linear"),
        ("net.onnx", "uf.open_model"),
    ],
)
def test_what_has_no_single_reading_is_refused(model, message, plain):
    with pytest.raises(uf.InputError, match=message):
        uf.audit(model, *plain[1:3], THREAT)


class Tokens(nn.Module):
    """Written for batches of `size`, with a class token as a transformer has."""

    def __init__(self, size, mixes=False):
        super().__init__()
        self.size, self.mixes, self.token, self.head = size, mixes, torch.rand(size * 64)[:64], nn.Linear(256, 3)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(self.size, 1, -1), x.view(self.size, 3, 64)], 1)
        return self.head(tokens.view(self.size, -1) + self.mixes * (len(x) != self.size))


@given(st.integers(1, 9), st.integers(1, 20), st.booleans())
def test_any_number_of_images_goes_through_a_fixed_batch(size, count, mixes):
    net, x = Tokens(size, mixes).eval(), torch.rand(count, 3, 8, 8)
    expected = net.head(torch.cat([net.token.expand(count, -1), x.flatten(1)], 1))
    torch.testing.assert_close(uf.predict(net, x), expected)
    assert isinstance(adapt(net, x), AnyBatch) != mixes  # the faster way is taken only if it gives the same answers


def test_a_model_that_fails_only_on_a_single_image_gets_two(plain):
    net, x, _, _ = plain
    model = Lambda(lambda x, net: net(x).squeeze().log_softmax(1), net)
    torch.testing.assert_close(uf.predict(model, x, batch_size=36), uf.predict(net, x).log_softmax(1))


def test_a_graph_that_was_recorded_in_train_mode_keeps_its_buffers():
    net = small_cnn().train()
    x, y = labelled(net)
    with warnings.catch_warnings(action="ignore"):
        model = torch.export.export(net, (x,), dynamic_shapes=forms.FREE_BATCH).module()
    before = snapshot(model)
    uf.attacks.PGD(3)(model, x, y, THREAT)
    assert snapshot(model) == before


def test_the_newer_switch_for_tf32_is_left_alone(plain):
    net, x, y, expected = plain
    with torch.backends.flags(fp32_precision="ieee"):
        assert torch.equal(uf.audit(net, x, y, THREAT, effort="quick").robust, expected.robust)
        assert torch.backends.fp32_precision == "ieee"
