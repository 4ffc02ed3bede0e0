"""Each named attack is its paper's algorithm."""

import dataclasses
import warnings

import literal_attacks
import pytest
import torch
from common import reference_case
from helpers import DEVICE, Lambda, Linear, labelled, small_cnn
from literal_rays import rays

import unfooled as uf
from unfooled.attacks import APGD, FAB, FMN, PGD, DeepFool


def with_fixed_start(threat):
    """The same threat, whose random start depends on the image alone."""

    def sample(self, origin, generator=None):
        pattern = torch.rand(origin.shape[1:], generator=torch.Generator().manual_seed(0)).to(origin)
        return self.project(origin + (2 * pattern - 1) * self.radius, origin)

    return type("Fixed", (type(threat),), {"sample": sample})(threat.radius)


def disagreements(model, x, y, threat, attack):
    fixed = with_fixed_start(threat)
    problem = model, x, y, fixed.sample(x), threat.eps, threat.norm, attack.steps
    if isinstance(attack, PGD):
        literal = literal_attacks.pgd(*problem, attack.step_size or 2.5 * threat.eps / attack.steps)
    else:
        literal = literal_attacks.apgd(*problem)
    assert 0.1 < literal.float().mean() < 0.9
    return int((attack(model, x, y, fixed).success != literal).sum())


@pytest.mark.parametrize("threat", [uf.Linf(0.06), uf.L2(1.2)], ids=str)
@pytest.mark.parametrize("attack", [PGD(20), APGD()], ids=lambda attack: attack.name)
def test_pgd_and_apgd_break_the_images_that_a_literal_version_breaks(checkpoint, digits, threat, attack):
    test = digits.test[:500].to(DEVICE)
    assert disagreements(uf.load(checkpoint).to(DEVICE), test.images, test.labels, threat, attack) <= 1


@pytest.mark.parametrize(("name", "threat"), [("mnist_cnn_a_adv", uf.Linf(0.3)), ("cifar_resnet2b", uf.L2(0.25))])
@pytest.mark.parametrize("attack", [PGD(), APGD()], ids=lambda attack: attack.name)
def test_the_same_holds_on_1000_images_of_published_models(reference, name, threat, attack):
    assert disagreements(*reference_case(reference, name, 1000, DEVICE), threat, attack) <= 2


def test_pgd_stops_at_a_cycle_and_loses_nothing_by_it():
    net, attack, threat = small_cnn(), PGD(100, 0.003), uf.Linf(0.006)
    x, y = labelled(net, 300)
    stopped, full = (each(net, x, y, threat) for each in (attack, dataclasses.replace(attack, early_stop=False)))
    assert torch.equal(stopped.success, full.success)
    assert stopped.success.float().mean() < 0.5
    assert 2 * stopped.passes.total < full.passes.total


def test_a_random_model_is_never_taken_to_cycle():
    model = Lambda(lambda x: torch.stack([9 + torch.rand_like(x[:, 0, 0, 0]), x.mean((1, 2, 3))], 1))
    assert PGD(60, 0.05)(model, torch.rand(5, 1, 2, 2), [0] * 5, uf.Linf(0.1)).passes.backward == 5 * 60


def peers_examples(attack, kind, model, x, y):
    if isinstance(attack, FAB):
        peer = pytest.importorskip("pyautoattack.fab_pt").FABAttack_PT
        return peer(model, norm=kind.__name__, n_iter=attack.steps, eps=1e9).perturb(x, y)
    foolbox, name = pytest.importorskip("foolbox"), f"{kind.__name__}{type(attack).__name__}Attack"
    settings = {"max_stepsize": kind.minimum_norm_step} if isinstance(attack, FMN) else {}
    peer = getattr(foolbox.attacks, name.replace("infFMN", "InfFMN"))(steps=attack.steps, **settings)
    return peer.run(foolbox.PyTorchModel(model, (0, 1), x.device), x, y)


@pytest.mark.parametrize(
    ("attack", "kind"),
    [(DeepFool(), uf.Linf), (DeepFool(), uf.L2), (FMN(), uf.Linf), (FMN(), uf.L1)]
    + [(FAB(20), kind) for kind in (uf.Linf, uf.L2, uf.L1)],
)
def test_the_smallest_changes_are_those_of_a_peer(checkpoint, digits, attack, kind):
    model, test = uf.load(checkpoint).to(DEVICE), digits.test[:40].to(DEVICE)
    x, y = test.images, uf.predict(model, test.images).argmax(1)
    with warnings.catch_warnings(action="ignore"):
        theirs = kind().measure(peers_examples(attack, kind, model, x, y) - x)
    ratios = (attack(model, x, y, kind()).distance / theirs)[theirs > 0]
    assert len(ratios) >= 30
    assert float(ratios.median()) == pytest.approx(1, abs=0.01)


def test_rays_takes_the_papers_path():
    net = small_cnn()
    x, y = labelled(net, 20)
    expected = (rays(net, x, y, 400) - x).flatten(1).abs().amax(1)
    found = uf.attacks.RayS(400)(net, x, y, uf.Linf()).distance
    assert ((found - expected).abs() < 0.02 * expected)[expected > 0].float().mean() >= 0.9


@pytest.mark.parametrize(
    ("attack", "kind", "most"),
    [(uf.attacks.HopSkipJump, uf.L2, 1.1), *((uf.attacks.GuidedHopSkipJump, kind, 1.03) for kind in (uf.L2, uf.Linf))],
)
def test_decisions_alone_come_near_a_linear_models_optimum(attack, kind, most):
    case = Linear(20, clipped=-0.2)
    ratios = attack(5000)(case.model, case.x, case.y, kind()).distance / case.distance(kind)
    assert 0.999 <= ratios.min() <= ratios.median() <= most
