"""Models that hide their gradients."""

import pytest
import torch
import torch.nn.functional as F
from fakes import FAKES, InFront, Inside
from helpers import DEVICE, Lambda, labelled, small_cnn
from torch import nn

import unfooled as uf

THREAT = uf.Linf(0.06)


@pytest.fixture(scope="module")
def case(checkpoint, digits):
    """A trained network as one flat sequence, some digits, and the accuracy that the audit leaves it."""
    trained = uf.load(checkpoint).to(DEVICE)
    net, test = nn.Sequential(trained.normalize, *trained.features, *trained.head).eval(), digits.test[:100].to(DEVICE)
    return net, test.images, test.labels, uf.audit(net, test.images, test.labels, THREAT).robust_accuracy


@pytest.mark.parametrize("name", FAKES)
def test_each_fake_defence_is_seen_through_and_named(case, name):
    (net, x, y, truth), fake = case, FAKES[name]
    model = fake.build(net)
    report = uf.audit(model, x, y, THREAT)
    assert any(finding.code == fake.code and fake.cause in finding.message for finding in report.findings)
    assert report.trusted
    if name in ("6-bit pixels", "integer features", "zeroing hook"):  # no cause is named that is not there
        assert "detach" not in report.findings[0].message
    if fake.adaptive is None:
        assert report.robust_accuracy == pytest.approx(truth, abs=0.011)
    else:
        view = uf.attacks.EOT(fake.adaptive(net), 4 if fake.code == "random" else 1)
        examples = uf.attacks.BIM(steps=20)(model, x, y, THREAT, via=view).examples
        adaptive = sum((uf.predict(model, examples).argmax(1) == y).double().mean() for _ in range(16)) / 16
        assert report.robust_accuracy <= adaptive + 0.02


def without_gradient(x, net):
    with torch.no_grad():
        return net(x)


def rounded_in_place(z):
    z = z * 1e4
    z.round_()
    return z / 1e4


def per_image(x):
    return torch.stack([torch.tensor(image.detach().cpu().tolist(), device=x.device) for image in x])


@pytest.mark.parametrize(
    "mask",
    [
        lambda net: Lambda(without_gradient, net),
        lambda net: Inside(net, lambda z: z.data),
        lambda net: Inside(net, rounded_in_place),
        lambda net: Inside(net, lambda z: z - z % 1e-4),
        lambda net: Inside(net, lambda z: torch.div(z, 1e-4, rounding_mode="floor") * 1e-4),
        lambda net: Inside(net, lambda z: z.detach() + 1e-3 * (z.detach() - z)),
        lambda net: Inside(net, lambda z: torch.cat([z[:, :1], z[:, 1:].detach()], 1)),
        lambda net: Inside(net, lambda z: torch.where(z >= 0, z, (-z - 1).sqrt())),
        lambda net: Inside(net, after=lambda z: (3 * z.softmax(1)).tanh()),
        lambda net: Inside(net, after=lambda z: (z == z.amax(1, keepdim=True)).float()),
        lambda net: Inside(nn.Sequential(InFront(nn.Identity(), per_image), *net)),
    ],
)
def test_other_masks_that_change_no_decision(case, mask):
    net, x, y, truth = case
    report = uf.audit(mask(net), x, y, THREAT)
    assert report.robust_accuracy == pytest.approx(truth, abs=0.011)
    assert report.findings


def test_false_gradients_do_not_fool_it(case, checkpoint):
    _, x, y, truth = case
    with uf.feedback.false_gradients(net := uf.feedback.convert(uf.load(checkpoint).to(DEVICE))):
        report = uf.audit(net, x, y, THREAT)
    assert report.robust_accuracy == pytest.approx(truth, abs=0.011)
    assert "custom backward" in report.findings[0].message


class Sealed(nn.Module):
    """Runs a network where no operation can be watched, as another runtime would."""

    def __init__(self, net, views=None):
        super().__init__()
        self.hidden = [net]
        if views:
            self.attack_views = lambda: views

    def forward(self, x):
        with torch._C.DisableTorchFunction():
            return self.hidden[0](x.detach().clone()).detach()


def test_an_offered_view_is_used_on_a_nested_module_too(case):
    net, x, y, truth = case
    model = nn.Sequential(net[0], Sealed(net[1:], {"bare": net[1:]}))
    report = uf.audit(model, x, y, THREAT)
    assert report.robust_accuracy == pytest.approx(truth, abs=0.011)
    assert "the view 1.bare" in report.findings[0].message
    assert "forward" not in vars(model[1])


def test_a_view_that_fails_is_reported(case):
    net, x, y, _ = case
    model = Lambda(lambda x, net: net(x), net)
    model.attack_views = lambda: {"faulty": lambda x: 1 / 0}
    report = uf.audit(model, x, y, THREAT, effort="quick")
    assert [finding.code for finding in report.findings] == ["unusable-view"]
    assert "division by zero" in report.findings[0].message


@pytest.mark.parametrize(("after", "least"), [(lambda z: z, 0.5), (lambda z: F.one_hot(z.argmax(1), 10).float(), 0.25)])
def test_with_no_gradient_at_all_it_searches_blindly_and_doubts_itself(case, after, least):
    net, x, y, truth = case
    report = uf.audit(Sealed(Inside(net, after=after)), x, y, THREAT, effort="quick")
    assert not report.trusted
    found = (report.clean_accuracy - report.robust_accuracy) / (report.clean_accuracy - truth)
    assert least < found < 1.1


def test_a_blind_search_that_wins_is_a_finding(case):
    net, x, y, _ = case
    backwards = Lambda(lambda x, net: net(2 * x.detach() - x), net)
    report = uf.audit(Sealed(net, {"misleading": backwards}), x, y, uf.Linf(0.15), effort="quick")
    assert {"gradient-free-wins", "unbounded-fails"} & {finding.code for finding in report.findings}
    assert not report.trusted


def test_a_costly_model_is_attacked_through_its_cheap_views_and_not_trusted():
    net, shown = small_cnn(), []
    x, y = labelled(net, 60)

    def costly(x):
        shown.append(len(x))
        return net(x)

    expected = uf.audit(model := Lambda(costly), x, y, uf.Linf(0.03))
    usual, shown[:] = sum(shown), []
    model.cheap_attack_views = lambda: {"rough": lambda x: net(x * 0.98), "exact": net}
    report = uf.audit(model, x, y, uf.Linf(0.03))
    assert 0 < report.robust_accuracy == expected.robust_accuracy < 1
    assert sum(shown) < usual / 5
    assert [each.code for each in report.findings if not each.resolved] == ["costly-model"]
    assert uf.audit(model, x, y, uf.Linf(0.5)).trusted  # with no survivor, there is nothing left to doubt
    assert uf.audit(model, x[:4], y[:4], uf.Linf(0.03), effort="thorough").trusted
    curve = uf.audit(model, x, y, uf.Linf(), effort="quick")
    assert curve.accuracy_at(0.03) == pytest.approx(expected.robust_accuracy, abs=0.1)
    assert not curve.trusted
    assert "self-check" not in [each.name for each in curve.checks]


@pytest.mark.parametrize("threat", [uf.Linf(0.03), uf.Linf()], ids=str)
def test_a_second_model_gets_every_image_of_a_costly_model(threat):
    net = small_cnn()
    x, y = labelled(net, 24)
    model = Lambda(lambda x: net(x))
    model.cheap_attack_views = lambda: {"backwards": lambda x: net(2 * x.detach() - x)}
    found, misled = (uf.audit(model, x, y, threat, via=via, effort="quick") for via in (net, None))
    expected = uf.audit(net, x, y, uf.Linf(0.03)).robust_accuracy
    assert (found.radii > 0.0301).float().mean() == pytest.approx(expected, abs=0.1)
    assert (misled.radii > 0.0301).float().mean() > expected + 0.15


def test_a_costly_model_under_suspicion_is_audited_like_any_other():
    net = small_cnn()
    x, y = labelled(net, 8)
    model = Lambda(lambda x: net(2 * x.detach() - x + 1e-3 * torch.randn_like(x)))
    model.cheap_attack_views = lambda: {"without noise": net}
    report = uf.audit(model, x, y, uf.Linf(0.03), effort="quick")
    assert (report.draws, "costly-model" in [each.code for each in report.findings]) == (16, False)
