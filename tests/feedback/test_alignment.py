import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE
from torch import nn

import unfooled as uf


def dense():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.Tanh(), nn.Linear(6, 3)).double().to(DEVICE)


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 6, 3, stride=2, groups=2), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 3)).double().to(DEVICE)


def random(*shape):
    return torch.rand(shape, dtype=torch.float64, device=DEVICE)


def test_dense_weight_gradients_are_equation_4():
    net, x, error = uf.feedback.convert(dense()), random(4, 5), random(4, 3)
    net(x).backward(error)
    h1, h2 = net[:2](x), net[:4](x)
    d2 = (error @ net[4].feedback) * (1 - h2**2)
    d1 = (d2 @ net[2].feedback) * (1 - h1**2)
    for layer, delta, below in (net[4], error, h2), (net[2], d2, h1), (net[0], d1, x):
        torch.testing.assert_close(layer.weight.grad, delta.T @ below)
        torch.testing.assert_close(layer.bias.grad, delta.sum(0))


def test_convolutional_weight_gradients_are_equation_4():
    net, x, error = uf.feedback.convert(convolutional()), random(4, 2, 5, 5), random(4, 3)
    net(x).backward(error)
    h1, h2 = net[:2](x), net[:4](x)
    d2 = (error @ net[5].feedback).view_as(h2) * (1 - h2**2)
    d1 = F.conv_transpose2d(d2, net[2].feedback, stride=2, groups=2) * (1 - h1**2)
    first = torch.einsum("nop,nkp->ok", d1.flatten(2), F.unfold(x, 3, padding=1))
    second = torch.einsum("ngop,ngkp->gok", d2.view(4, 2, 3, -1), F.unfold(h1, 3, stride=2).view(4, 2, 18, -1))
    torch.testing.assert_close(net[0].weight.grad.flatten(), first.flatten())
    torch.testing.assert_close(net[2].weight.grad.flatten(), second.flatten())


def test_eval_mode_gives_the_true_gradient_unless_asked():
    net, x = uf.feedback.convert(convolutional()).eval(), random(2, 2, 5, 5).requires_grad_()
    assert torch.autograd.gradcheck(net, x)  # against finite differences
    with uf.feedback.false_gradients(net):
        assert not torch.autograd.gradcheck(net, x, raise_exception=False)
        (false,) = torch.autograd.grad(net(x).sum(), x)
    assert torch.autograd.gradcheck(net, x)
    torch.testing.assert_close(false, torch.autograd.grad(net.train()(x).sum(), x)[0])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(4, 3, bias=False), (2, 5, 4)),
        (lambda: nn.Conv1d(2, 4, 3, dilation=2), (2, 2, 9)),
        (lambda: nn.Conv2d(2, 4, 3, padding="same"), (2, 6, 6)),
        (lambda: nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), (2, 2, 6, 6)),
        (lambda: nn.Conv3d(2, 2, 2, groups=2, bias=False), (2, 2, 3, 3, 3)),
    ],
)
def test_with_b_equal_to_w_it_is_backpropagation(layer, shape):
    plain = nn.Sequential(layer(), nn.ReLU(inplace=True)).double().to(DEVICE)
    net, x = uf.feedback.convert(copy.deepcopy(plain)), random(*shape).requires_grad_()
    net[0].feedback.copy_(net[0].weight.detach())
    ours, theirs = (torch.autograd.grad(m(x).square().sum(), [x, *m.parameters()]) for m in (net, plain))
    torch.testing.assert_close(ours, theirs)


def test_conversion_keeps_the_parameters_and_the_function():
    net, x = uf.models.build("resnet18", width=4).eval(), torch.rand(2, 3, 32, 32)
    before, scores = list(net.named_parameters()), net(x)
    assert list(uf.feedback.convert(net).named_parameters()) == before
    assert torch.equal(net(x), scores)
    assert "conv1.feedback" in dict(net.named_buffers())


def test_a_layer_that_cannot_be_converted_is_named():
    net = nn.ModuleDict({"first": nn.Linear(2, 2), "memory": nn.LSTM(2, 2)})
    with pytest.raises(uf.InputError, match=r"memory \(LSTM\)"):
        uf.feedback.convert(net)
    assert uf.feedback.rule_of(net) is None
    with pytest.raises(uf.InputError, match="Choose from: fa"):
        uf.feedback.convert(dense(), "hebb")
