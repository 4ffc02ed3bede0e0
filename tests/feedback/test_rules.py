"""Each rule's gradients against its formula, written out by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE
from torch import nn

import unfooled as uf

RULES = list(uf.feedback.RULES)


def random(*shape):
    return torch.rand(shape, dtype=torch.float64, device=DEVICE)


def sent_back(layer, back, output_error, below):
    """The error of `layer`'s input `below`. `back` sends the layer's own error through a matrix of W's shape."""
    w, stored = layer.weight.detach(), layer.feedback
    match layer.rule:
        case "fa":
            return back(stored)
        case "dfa":
            matrix = stored[:, :, : below.shape[2], : below.shape[3]] if below.ndim == 4 else stored
            return (output_error @ matrix.flatten(1)).view_as(below)
        case "sign":
            return back(w.sign() * w.abs().mean())
        case "sign-init":
            return back(w.sign() * stored.abs())
        case "sign-norm":
            return back(w.sign() * w.norm() / w.sign().norm())
        case "fa-norm":
            return back(stored) * back(w).norm() / back(stored).norm()


@pytest.mark.parametrize("rule", RULES)
def test_dense_network(rule):
    net = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.Tanh(), nn.Linear(6, 3)).double().to(DEVICE)
    x, error = random(4, 5), random(4, 3)
    uf.feedback.convert(net, rule)(x).backward(error)
    h1, h2 = net[:2](x), net[:4](x)
    d2 = sent_back(net[4], lambda b: error @ b, error, h2) * (1 - h2**2)
    d1 = sent_back(net[2], lambda b: d2 @ b, error, h1) * (1 - h1**2)
    for layer, delta, below in (net[4], error, h2), (net[2], d2, h1), (net[0], d1, x):
        torch.testing.assert_close(layer.weight.grad, delta.T @ below)
        torch.testing.assert_close(layer.bias.grad, delta.sum(0))


@pytest.mark.parametrize("rule", RULES)
def test_convolutional_network(rule):
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 6, 3, stride=2, groups=2), nn.Tanh()
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 3)).double().to(DEVICE)
    x, error = random(4, 2, 5, 5), random(4, 3)
    uf.feedback.convert(net, rule)(x).backward(error)
    h1, h2 = net[:2](x), net[:4](x)
    d2 = sent_back(net[5], lambda b: error @ b, error, h2.flatten(1)).view_as(h2) * (1 - h2**2)
    d1 = sent_back(net[2], lambda b: F.conv_transpose2d(d2, b, stride=2, groups=2), error, h1) * (1 - h1**2)
    first = torch.einsum("nop,nkp->ok", d1.flatten(2), F.unfold(x, 3, padding=1))
    second = torch.einsum("ngop,ngkp->gok", d2.view(4, 2, 3, -1), F.unfold(h1, 3, stride=2).view(4, 2, 18, -1))
    torch.testing.assert_close(net[0].weight.grad.flatten(), first.flatten())
    torch.testing.assert_close(net[2].weight.grad.flatten(), second.flatten())
    torch.testing.assert_close(net[2].bias.grad, d2.sum((0, 2, 3)))


@pytest.mark.parametrize("rule", RULES)
def test_a_residual_network_learns_in_a_plain_loop(rule):
    torch.manual_seed(0)
    net = copy.deepcopy(uf.feedback.convert(uf.models.build("resnet18", width=4, classes=4), rule)).to(DEVICE)
    x, y = torch.rand(16, 3, 20, 20, device=DEVICE), torch.arange(16, device=DEVICE) % 4
    optimizer, losses = torch.optim.Adam(net.parameters(), 3e-3), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(net(x), y))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    assert all(parameter.grad.any() for parameter in net.parameters())


def test_dfa_keeps_the_errors_of_two_passes_apart():
    net = uf.feedback.convert(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double().to(DEVICE), "dfa")
    a, b = random(5, 3), random(2, 3)
    together = torch.autograd.grad(net(a).square().sum() + net(b).exp().sum(), net[0].weight)[0]
    apart = [torch.autograd.grad(loss, net[0].weight)[0] for loss in (net(a).square().sum(), net(b).exp().sum())]
    torch.testing.assert_close(together, sum(apart))


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(4, 2), nn.Linear(3, 4)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def test_dfa_asks_for_the_output_layer_where_it_is_not_the_last(tmp_path):
    with pytest.raises(uf.InputError, match="output="):
        uf.feedback.convert(HeadFirst(), "dfa")(torch.rand(2, 3)).sum().backward()
    uf.save(uf.feedback.convert(HeadFirst(), "dfa", output="head"), tmp_path / "net")
    net = uf.load(tmp_path / "net", model=HeadFirst()).train()
    net(torch.rand(2, 3)).sum().backward()
    assert net.body.weight.grad.any()
    with pytest.raises(uf.InputError, match=r"rule fa, but .* has dfa"):
        uf.load(tmp_path / "net", model=uf.feedback.convert(HeadFirst()))


@pytest.mark.parametrize(("sign", "angle", "agreement"), [(1, 0, 1), (-1, 180, 0)])
def test_alignment_has_its_known_answers(sign, angle, agreement):
    net = uf.feedback.convert(nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)))
    net[1].feedback.copy_(net[1].weight.detach())
    net[3].feedback.copy_(sign * net[3].weight.detach())
    measured = uf.feedback.alignment(net, torch.rand(6, 1, 4, 4), [0, 1, 2] * 2)
    assert measured.angles == pytest.approx({"1": angle, "3": 0}, abs=0.01)
    assert measured.sign_agreement == agreement


def test_adam_divides_out_the_scale_of_b(digits):
    def moves(scale, optimizer):
        net = uf.feedback.convert(uf.models.build("table1-mnist").double(), "fa")
        for name, buffer in net.named_buffers():
            buffer.mul_(scale if name.endswith("feedback") else 1)
        before, steps = (first := next(net.parameters())).detach().clone(), optimizer(net.parameters(), 1e-4)
        for batch in (digits.train[start : start + 16] for start in range(0, 160, 16)):
            steps.zero_grad()
            F.cross_entropy(net(batch.images.double()), batch.labels).backward()
            steps.step()
        return first.detach() - before

    def change(optimizer):
        usual = moves(1, optimizer)
        return (moves(3, optimizer) - usual).norm() / usual.norm()

    assert change(torch.optim.Adam) < 0.01
    assert change(torch.optim.SGD) > 10


def test_training_tracks_alignment(digits):
    history = uf.train(uf.feedback.convert(uf.models.build("cnn", width=8)), digits, epochs=3, learning_rate=2e-3)
    before, *_, after = history.alignments
    assert len(history.alignments) == 4
    assert before.sign_agreement == pytest.approx(0.5, abs=0.05)
    assert after.angles["head.1"] < 70 < before.angles["head.1"]
    assert uf.reporting.alignment_plot(history).startswith(b"\x89PNG")
