"""Attacks against a linear model, whose optimum is known in closed form."""

import pytest
import torch
from helpers import Linear

import unfooled as uf
from unfooled.attacks import APGD, BIM, FGSM, FMN, PGD, Boundary, CarliniWagner, DeepFool, Square
from unfooled.attacks.apgd import APGDT
from unfooled.attacks.boundary import GuidedBoundary
from unfooled.attacks.fab import FAB
from unfooled.attacks.square import GuidedSquare
from unfooled.attacks.targeted import TargetedPGD
from unfooled.gradients import losses

PROBLEMS = [{"shape": (3, 8, 8), "seed": 0}, {"shape": (1, 28, 28), "seed": 1}, {"shape": (3, 32, 32), "seed": 2}]


@pytest.fixture(scope="module", params=PROBLEMS, ids=lambda problem: "x".join(map(str, problem["shape"])))
def problem(request):
    return Linear(**request.param)


@pytest.mark.parametrize("kind", [uf.Linf, uf.L2, uf.L1])
@pytest.mark.parametrize("attack", [FGSM, BIM, PGD, APGD, APGDT, TargetedPGD])
def test_gradient_attacks_break_all_that_have_three_percent_to_spare(problem, attack, kind):
    if attack is FGSM and kind is uf.L2:  # one step can't win back what clipping takes, so no pixel lies at 0 or 1
        problem = Linear(shape=problem.x.shape[1:], clipped=0)
    truth = problem.distance(kind)
    for radius in truth.sort().values[[8, 20, 39]] * 1.03:
        success = attack()(problem.model, problem.x, problem.y, kind(float(radius))).success
        assert success[truth * 1.03 <= radius].all()
        assert not success[truth > radius * 1.001].any()


@pytest.mark.parametrize(
    ("attack", "kind"),
    [(attack, kind) for attack in (DeepFool(), FMN(), FMN(give_up=True), FAB()) for kind in (uf.L2, uf.Linf)]
    + [(CarliniWagner(adaptive=True), uf.L2), (FAB(), uf.L1)],
)
def test_smallest_change_is_within_three_percent(problem, attack, kind):
    result = attack(problem.model, problem.x, problem.y, kind())
    assert result.success.all()
    ratio = result.distance / problem.distance(kind)
    assert ratio.min() > 0.999
    assert ratio.max() < 1.03


def test_fmn_in_l1_loses_a_little_to_clipping_after_its_projection(problem):
    result = FMN()(problem.model, problem.x, problem.y, uf.L1())
    assert result.success.all()
    assert (result.distance / problem.distance(uf.L1)).max() < 1.05


@pytest.mark.parametrize("attack", [Boundary, GuidedBoundary])
def test_boundary_is_within_a_quarter(problem, attack):
    result = attack()(problem.model, problem.x[:8], problem.y[:8], uf.L2())
    assert result.success.all()
    assert (result.distance / problem.distance(uf.L2)[:8]).max() < 1.25


@pytest.mark.parametrize(("kind", "spare"), [(uf.Linf, 1.2), (uf.L2, 2.0)])
@pytest.mark.parametrize("attack", [Square, GuidedSquare])
def test_square_breaks_those_with_room_to_spare(attack, kind, spare):
    problem = Linear()
    truth = problem.distance(kind)
    radius = float(truth.median()) * spare
    assert attack()(problem.model, problem.x, problem.y, kind(radius)).success[truth * spare <= radius].all()


def test_carlini_wagner_reaches_its_confidence():
    problem = Linear()
    result = CarliniWagner(confidence=0.5, adaptive=True)(problem.model, problem.x, problem.y, uf.L2())
    assert torch.all(losses.margin_loss(uf.predict(problem.model, result.examples), problem.y) >= 0.5)
    problem.gap += 0.5
    assert (result.distance / problem.distance(uf.L2)).max() < 1.03


def test_carlini_wagner_as_published_finds_the_optimum_too():
    problem = Linear(count=8)
    result = CarliniWagner(steps=300)(problem.model, problem.x, problem.y, uf.L2())
    assert result.success.all()
    assert (result.distance / problem.distance(uf.L2)).median() < 1.15  # tanh barely moves the pixels at 0 and 1
