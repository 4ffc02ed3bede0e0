"""Gradients that are recovered with no help from the model, against those of its differentiable original."""

import warnings
from copy import deepcopy

import forms
import numpy as np
import pipelines
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, labelled, small_cnn
from PIL import Image
from scipy import ndimage, special
from torch import nn

import unfooled as uf
from unfooled.gradients.float_twin import FloatTwin
from unfooled.gradients.soft_choices import SoftChoices
from unfooled.gradients.stand_ins import median
from unfooled.gradients.tracing import Traced, learn_stand_ins

RANDOM = torch.Generator().manual_seed(0)
X = F.interpolate(torch.rand(16, 3, 5, 6, generator=RANDOM), (20, 24), mode="bilinear") * 0.8 + 0.1
MATRIX = torch.randn(1440, 5, generator=RANDOM) / 30
outside = pipelines.in_numpy


def cosine(first, second, x=X):
    """Between the two functions' gradients of one random sum of their outputs."""
    gradients = []
    for function in first, second:
        output = function(leaf := x.clone().requires_grad_()).flatten(1)
        weights = torch.randn(output.shape[1], generator=torch.Generator().manual_seed(1))
        gradients.append(torch.autograd.grad((output @ weights).sum(), leaf)[0].flatten(1))
    return float(F.cosine_similarity(*gradients).mean())


STEPS = {
    "a shift": (outside(lambda a: np.roll(a, 2, 3)), lambda x: x.roll(2, 3)),
    "a far shift": (outside(lambda a: np.roll(a, 9, 2)), lambda x: x.roll(9, 2)),
    "a mirror blend": (outside(lambda a: a + a[..., ::-1]), lambda x: x + x.flip(3)),
    "a crop, in BGR": (outside(lambda a: a[:, ::-1, 3:17, 5:19]), lambda x: x.flip(1)[:, :, 3:17, 5:19]),
    "a quarter turn": (outside(lambda a: np.rot90(a, 1, (2, 3))), lambda x: x.rot90(1, (2, 3))),
    "grey": (outside(lambda a: a.mean(1)), lambda x: x.mean(1)),
    "Pillow's resize": (
        pipelines.by_pillow(lambda photo: photo.resize((11, 9), Image.BICUBIC)),
        lambda x: F.interpolate(x, (9, 11), mode="bicubic", antialias=True),
    ),
    "channels last": (
        outside(lambda a: a[:, :, ::2, ::2].transpose(0, 2, 3, 1)),
        lambda x: x[:, :, ::2, ::2].permute(0, 2, 3, 1),
    ),
    "a median": (outside(lambda a: ndimage.median_filter(a, (1, 1, 3, 3), mode="nearest")), lambda x: median(x, 3)),
    "a logistic head": (
        lambda x: outside(lambda a: special.softmax(a @ MATRIX[:180].numpy(), 1))(F.max_pool2d(x, (2, 4)).flatten(1)),
        lambda x: (F.max_pool2d(x, (2, 4)).flatten(1) @ MATRIX[:180]).softmax(1),
    ),
    "a linear model": (outside(lambda a: a.reshape(len(a), -1) @ MATRIX.numpy()), lambda x: x.flatten(1) @ MATRIX),
    "two steps": (
        lambda x: outside(lambda a: a[:, :, ::-1])(outside(lambda a: a[..., 2:])(x) * 2),
        lambda x: x[..., 2:].flip(2),
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_stand_in_is_learned_for_a_step_outside_pytorch(name):
    step, original = STEPS[name]

    def model(x):
        return step(x).flatten(1)

    traced, other = (
        Traced(model, learn_stand_ins(model, X, 7, 10**6)),
        (X + 0.1 * torch.rand(X.shape, generator=RANDOM))[:5],
    )
    assert cosine(traced, original, other) > 0.99
    assert torch.equal(traced(other.clone().requires_grad_()), model(other))


def test_no_stand_in_is_made_up_for_a_whole_network_and_few_queries_are_spent():
    shown = []

    def network(a):
        shown.append(len(a))
        return np.sin(30 * a.reshape(len(a), -1) @ MATRIX.numpy())

    assert not learn_stand_ins(outside(network), X, 16, 10**6)
    assert sum(shown) < 200


def test_soft_choices_follow_the_hard_ones():
    x, table = torch.randn(200, 6, generator=RANDOM), torch.randn(6, 4, generator=RANDOM)
    labels = torch.tensor([0, 1, 2, 0, 1, 3])
    models = {
        "one_hot": lambda x: F.one_hot(x.argmax(1), 6).float(),
        "max": lambda x: table[x.max(1).indices],
        "argmin": lambda x: table[x.argmin(dim=1)],
        "topk": lambda x: table[x.topk(2, largest=False).indices].mean(1),
        "neighbours": lambda x: F.one_hot(labels[x.topk(2).indices], 4).float().mean(1),
        "where": lambda x: torch.where((x[:, 0] > 0.2)[:, None], table[0], table[1]),
    }
    for name, model in models.items():
        soft = SoftChoices(model, logarithm=False)
        assert F.cosine_similarity(soft(x), model(x)).mean() > 0.8, name
        (gradient,) = torch.autograd.grad((soft(leaf := x.clone().requires_grad_()) * model(x)).sum(), leaf)
        assert soft.count == 1
        assert (model(x - 2 * gradient.sign()) != model(x)).any(1).float().mean() > 0.8, name
    soft = SoftChoices(lambda x: x.relu(), logarithm=False)
    assert torch.equal(soft(x), x.relu())
    assert soft.count == 0


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(6, 3, 1)
        self.norm, self.act, self.rest = nn.BatchNorm2d(3), nn.Hardswish(), small_cnn().cpu()

    def forward(self, x):
        return self.rest(self.act(self.second(torch.cat([(x + self.first(x)).relu(), self.norm(x)], 1))) + x)


@pytest.mark.parametrize("name", ["torch.ao, dynamic", "torch.ao, static"])
def test_the_float_twin_of_a_quantised_model_is_its_original(name):
    torch.manual_seed(0)
    net = Residual().eval()
    net.rest = net.rest[:-1]
    x, y = (each.cpu() for each in labelled(net, 64))
    with warnings.catch_warnings(action="ignore"):
        model = forms.QUANTISED[name](deepcopy(net), x, None)
        twin = FloatTwin(model)
        assert cosine(twin, net, x) > 0.97
        torch.testing.assert_close(twin(x), net(x), rtol=0, atol=0.05)
        found, expected = (uf.audit(each, x, y, uf.Linf(0.02), effort="quick") for each in (model, net))
    assert found.trusted
    assert "its float twin" in found.findings[-1].message
    assert found.robust_accuracy <= expected.robust_accuracy + 2 / 64


def test_a_vote_of_neighbours_is_attacked_through_soft_choices():
    net = small_cnn().cpu()
    (known, labels), (x, _) = ((each.cpu() for each in labelled(net, count, seed=count)) for count in (300, 40))
    with torch.no_grad():
        features = net[:-2](known)
    model = Lambda(
        lambda x, f: F.one_hot(labels[torch.cdist(f(x), features).topk(5, largest=False).indices], 4).float().mean(1),
        net[:-2],
    )
    report = uf.audit(model, x, uf.predict(model, x).argmax(1), uf.Linf(0.05), effort="quick")
    assert "the model with soft choices" in report.findings[0].message
    assert not any("substitute" in each.name for each in report.stages)
    assert report.robust_accuracy <= 0.05
