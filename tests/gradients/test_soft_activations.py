"""Soft slopes, against central differences that are written out."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, Lambda, labelled, small_cnn
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.jit._trace import trace

from unfooled.gradients.replay import replayed
from unfooled.gradients.soft_activations import softened
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.runner import Runner
from unfooled.runtime.view import View

ACTIVATIONS = {
    "relu": F.relu,
    "relu in place": nn.ReLU(inplace=True),
    "clamp": lambda z: z.clamp(min=0),
    "relu6": lambda z: F.relu6(8 * z),
    "leaky": nn.LeakyReLU(0.1, inplace=True),
    "prelu": nn.PReLU(192).to(DEVICE),
    "gelu": F.gelu,
    "silu": nn.SiLU(inplace=True),
    "elu": F.elu,
    "hardswish": F.hardswish,
    "tanh": torch.tanh,
    "gate": lambda z: z * torch.sigmoid(1.7 * z),
    "gate by exp": lambda z: z / (1 + torch.exp(-z / 4)),
    "softsign": lambda z: z / (1 + z.abs()),
    "where": lambda z: torch.where(z > 0, z, 0.1 * z),
    "mask": lambda z: z * (z > 0.2),
    "several in place": lambda z: z.add(3).clamp_(0, 6).mul_(z).div_(6),
}


def soft_gradient(function, x, width):
    """The scores and gradient of `function` on a linear layer's outputs, and the widths that were used."""
    offset = torch.full((192,), 0.5, device=DEVICE)
    view = softened(
        View(lambda x: function(x.flatten(1) - offset), ModelInfo(), Runner(5)),
        x,
        torch.Generator(DEVICE).manual_seed(0),
    )
    view.model.width = width
    return *view.gradient(x, lambda scores: scores.sum(1)), [width * each for each in view.model.deviations.values()]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_keeps_its_values_and_gets_a_central_difference_as_its_slope(name):
    activation, (x, _) = ACTIVATIONS[name], labelled(small_cnn(), 8)
    scores, gradient, (w,) = soft_gradient(activation, x, 1.5)
    z = x.flatten(1) - 0.5
    assert torch.equal(scores, activation(z.clone()))
    torch.testing.assert_close(gradient.flatten(1), (activation(z + w) - activation(z - w)).detach() / (2 * w))
    assert w.mean().item() == pytest.approx(1.5 / 12**0.5, rel=0.15)  # the deviation of a uniform pixel


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.softmax(1) * torch.arange(192, device=DEVICE),
        lambda z: z.exp() / z.exp().sum(1, keepdim=True).log(),
        lambda z: z * (z.var(1, keepdim=True) + 1e-5).rsqrt(),
        lambda z: F.layer_norm(z, (192,)).cumsum(1),
        lambda z: F.dropout(z, 0.5, training=False).view(len(z), 192).contiguous().mul_(2),
        lambda z: z.flip(1) * z,
    ],
)
def test_what_is_no_activation_keeps_its_true_gradient(function):
    x, _ = labelled(small_cnn(), 8)
    torch.testing.assert_close(soft_gradient(function, x, 1.5)[1], soft_gradient(function, x, 0)[1])


@given(st.lists(st.sampled_from(["tanh", "gate", "softsign", "gelu", "silu", "add", "mix"]), min_size=1, max_size=6))
def test_in_any_network_of_smooth_activations_narrow_slopes_are_the_true_ones(layers):
    x, _ = labelled(small_cnn(), 4)
    steps = ACTIVATIONS | {
        "silu": F.silu,
        "add": lambda z: z.clone().add_(z.roll(1, 1)),
        "mix": lambda z: z + z.flip(1) / 2,
    }

    def network(z):
        for name in layers:
            z = steps[name](z)
        return z

    (scores, soft, _), (true_scores, true, _) = (soft_gradient(network, x, width) for width in (0.03, 0))
    assert torch.equal(scores, true_scores)
    assert (soft - true).norm() < 0.02 * true.norm()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_activations_inside_torchscript_are_softened_as_they_are_outside():
    net = small_cnn()
    x, _ = labelled(net, 8)
    script, gradients = trace(net, x), []
    for model in net, Lambda(lambda x: replayed(script, x)):
        view = softened(View(model, ModelInfo(), Runner(8)), x, torch.Generator(DEVICE).manual_seed(0))
        view.model.width = 1.5
        gradients.append(view.gradient(x, lambda scores: scores[:, 0])[1])
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(gradients[0], View.of(net, x).gradient(x, lambda scores: scores[:, 0])[1], atol=1e-2)


def test_a_slice_of_the_batch_is_not_taken_for_the_identity():
    def padded(x):
        return (2 * torch.cat([x, x[: -len(x) % 8]])).flatten(1)[: len(x)].tanh()

    x = torch.rand(8, 1, 2, 2)
    view = softened(View.of(Lambda(padded), x), x, torch.Generator())
    view.model.width = 1.0
    whole, some = (view.gradient(each, lambda scores: scores[:, 0])[1] for each in (x, x[:5]))
    torch.testing.assert_close(some, whole[:5])
