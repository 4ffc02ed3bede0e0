import copy

import pytest
import torch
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


@pytest.mark.parametrize("rule", uf.feedback.RULES)
def test_eval_mode_gives_the_true_gradient_unless_asked(rule):
    net, x = uf.feedback.convert(convolutional(), rule).eval(), random(2, 2, 5, 5).requires_grad_()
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
