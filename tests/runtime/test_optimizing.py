import pytest
import torch
from helpers import DEVICE, Lambda, small_cnn, snapshot
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import unfooled as uf
from unfooled.gradients import losses
from unfooled.runtime.first_layer import FirstConv
from unfooled.runtime.optimizing import optimized, shallow_copy
from unfooled.runtime.packed_layers import pack
from unfooled.runtime.view import View


@given(
    st.integers(1, 3), st.integers(1, 7), st.integers(1, 2), st.integers(0, 6), st.integers(7, 15), st.integers(7, 15)
)
def test_the_first_layers_gradient_is_pytorchs(channels, kernel, stride, padding, height, width):
    torch.manual_seed(0)
    conv, x = (
        nn.Conv2d(channels, 5, kernel, stride, padding % kernel),
        torch.rand(2, channels, height, width, requires_grad=True),
    )
    assert FirstConv.suits(conv)
    error = torch.randn_like(conv(x))
    torch.testing.assert_close(*(torch.autograd.grad(layer(x), x, error) for layer in (FirstConv(conv), conv)))


def reusing(x, conv, norm):
    z = conv(x)
    return (norm(z) + z).mean((2, 3))


def same_padding():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding="same"), nn.Flatten())


def norms_left(view):
    return sum(isinstance(module, nn.BatchNorm2d) for module in view.model.modules())


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (small_cnn, 0),
        (same_padding, 0),
        (lambda: uf.models.build("resnet18", width=4), 0),
        (lambda: Lambda(lambda x, net: net[5](net[:4](x).view(len(x), -1)), small_cnn()), 0),
        (lambda: Lambda(reusing, *small_cnn()[:2]), 1),
    ],
)
def test_the_copy_answers_like_the_original(build, left):
    model, x = build().eval().to(DEVICE), torch.rand(5, 3, 8, 8, device=DEVICE)
    before, view = snapshot(model), View.of(model, x, 8)
    twin = optimized(view, x[:1])
    assert norms_left(twin) == left
    ours, theirs = (
        each.gradient(x, losses.margin_loss, torch.zeros(5, dtype=torch.long, device=DEVICE)) for each in (twin, view)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-2 if DEVICE == "cuda" else 1e-5)
    assert snapshot(model) == before


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.integers(1, 2), st.integers(7, 12), st.booleans())
def test_packed_layers_have_pytorchs_first_and_second_derivatives(kernel, stride, padding, dilation, height, bias):
    torch.manual_seed(0)
    x = torch.rand(2, 130, height, 9, requires_grad=True)
    for layer in nn.Conv2d(130, 130, kernel, stride, padding, dilation, bias=bias), nn.Linear(9, 2000, bias=bias):
        pack(packed := shallow_copy(layer, {}))
        assert "forward" in vars(packed) or not torch.backends.mkldnn.is_available()
        results = []
        for each in layer, packed:
            (gradient,) = torch.autograd.grad((output := each(x)).square().mean(), x, create_graph=True)
            results.append((output, gradient * x.numel(), torch.autograd.grad(gradient.sum(), x)[0] * x.numel()))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
