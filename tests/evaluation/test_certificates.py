import json

import numpy as np
import pytest
import torch
from helpers import DEVICE, Lambda, Linear, small_cnn, snapshot
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import unfooled as uf
from unfooled.defenses import RandomizedSmoothing
from unfooled.evaluation import sequential


def linear_case(count, sigma=0.25):
    """A smoothed linear model answers as the plain one does, so an image's true radius is its distance to the plane."""
    case = Linear(count, shape=(1, 4, 4))
    return RandomizedSmoothing(case.model, sigma), case.x, case.y, (case.gap / case.slope.norm(dim=1)).to(DEVICE)


def proven(chances, wanted, draws, error_rate, stop=True):
    generator = np.random.default_rng(0)
    return sequential.prove(
        lambda index, more: generator.binomial(more, chances[index]), wanted, draws, error_rate, stop=stop
    )


@given(st.integers(1, 10**9), st.floats(1e-9, 0.5))
def test_the_looks_share_the_error_rate(draws, error_rate):
    looks = sequential.looks(draws, error_rate)
    assert list(looks) == sorted(looks)
    assert max(looks) == draws
    assert sum(looks.values()) == pytest.approx(error_rate)


def test_the_bound_is_clopper_and_pearsons():
    expected = [stats.binomtest(k, 50, alternative="greater").proportion_ci(0.99).low for k in (0, 1, 30, 50)]
    assert sequential.lower_bound(np.array([0, 1, 30, 50]), 50, 0.01) == pytest.approx(expected)


@pytest.mark.parametrize("stop", [True, False])
@pytest.mark.parametrize("chance", [0.5, 0.84, 0.99])
def test_a_probability_at_the_threshold_passes_no_more_often_than_the_error_rate(chance, stop):
    chances = np.full(10_000, chance)
    assert 0 < (proven(chances, chances, 100_000, 0.02, stop)[0] > chance).mean() < 0.02


@pytest.mark.parametrize("radius", [0, 1, 2])
def test_stopping_early_proves_as_much_as_all_the_draws_with_a_twentieth_of_them(radius):
    chances, wanted = stats.norm.cdf(np.linspace(-1, 4, 5000)), np.full(5000, stats.norm.cdf(radius))
    bounds, made = proven(chances, wanted, 100_000, 0.001)
    fixed = sequential.lower_bound(np.random.default_rng(1).binomial(100_000, chances), 100_000, 0.001) > wanted
    assert (bounds > wanted).mean() == pytest.approx(fixed.mean(), abs=0.003)
    assert made.mean() < 100_000 / 20


def test_no_more_certificates_are_wrong_on_a_linear_model_than_the_error_rate_allows():
    smooth, x, y, truth = linear_case(1000)
    barely_wrong = uf.certify(smooth, x, y, uf.L2(truth * 1.0001), draws=1000, error_rate=0.1)
    assert 0 < barely_wrong.certified_accuracy < 0.1
    found = uf.certify(smooth, x, y, uf.L2(0.2), draws=10_000)
    assert not (found.certified & (truth < 0.2)).any()
    assert found.certified[truth > 0.23].all()
    assert not uf.certify(smooth, x, 1 - y, uf.L2(0)).certified[truth > 0.01].any()


def test_with_no_radius_the_largest_is_found():
    smooth, x, y, truth = linear_case(50)
    found = uf.certify(smooth, x, y, uf.L2(), draws=20_000)
    assert (found.radii <= truth).all()
    assert (truth - found.radii)[truth < 0.4].max() < 0.03
    assert found.largest_radius == pytest.approx(0.25 * stats.norm.ppf(0.0005 ** (1 / 20_000)))


def test_other_norms_are_certified_through_the_ball_that_holds_them():
    smooth, x, y, _ = linear_case(40)
    l2, linf, l1 = (uf.certify(smooth, x, y, each, draws=2000) for each in (uf.L2(0.2), uf.Linf(0.05), uf.L1(0.2)))
    torch.testing.assert_close(linf.radii * 4, l2.radii)
    assert torch.equal(l1.certified, l2.certified)


def test_a_radius_beyond_reach_is_given_up_at_once():
    smooth, x, y, _ = linear_case(10)
    found = uf.certify(smooth, x, y, uf.L2(50))
    assert (found.certified_accuracy, int(found.draws.max())) == (0, 12)


def test_scores_with_nan_are_never_certified():
    smooth = RandomizedSmoothing(Lambda(lambda x: x.flatten(1)[:, :2] * torch.nan))
    assert not uf.certify(smooth, torch.rand(2, 1, 4, 4), [0, 1], uf.L2(0)).certified.any()


def test_the_model_and_the_random_state_are_left_alone():
    smooth, x = RandomizedSmoothing(small_cnn()).train(), torch.rand(3, 3, 8, 8)
    before, state = snapshot(smooth), torch.get_rng_state()
    first, second = (uf.certify(smooth, x, [0, 1, 2], uf.L2(), draws=100) for _ in range(2))
    assert snapshot(smooth) == before
    assert torch.equal(torch.get_rng_state(), state)
    assert first.per_image() == second.per_image()


@pytest.mark.parametrize(
    ("wrap", "arguments", "message"),
    [
        (lambda smooth: smooth.net, {}, "Only a smoothed model"),
        (lambda smooth: uf.models.Prepared(smooth, std=[0.2]), {}, "noise outermost"),
        (lambda smooth: smooth, {"threat": uf.Patch(2)}, "in L2, L∞ or L1"),
        (lambda smooth: smooth, {"threat": [uf.L2(1), uf.L1(1)]}, "one threat"),
        (lambda smooth: smooth, {"labels": [0, 2]}, "classes are 0 to 1"),
        (lambda smooth: smooth, {"error_rate": 0}, "error_rate"),
        (lambda smooth: smooth, {"draws": 0}, "draws"),
    ],
)
def test_bad_input_is_refused(wrap, arguments, message):
    smooth, x, y, _ = linear_case(2)
    with pytest.raises(uf.InputError, match=message):
        uf.certify(wrap(smooth), x, **{"labels": y, "threat": uf.L2(0.1)} | arguments)


def test_an_audit_shows_both_bounds_and_breaks_no_certified_image(tmp_path):
    smooth, x, y, truth = linear_case(40)
    report = uf.audit(smooth, x, y, uf.L2(0.2), effort="quick", out=tmp_path)
    assert 0.1 < report.certified_accuracy <= (truth > 0.2).float().mean()
    assert (report.robust[report.certified] > 0.5).all()
    assert report.robust_accuracy == pytest.approx(
        float((Linear(40, (1, 4, 4)).distance(uf.L2) > 0.2).float().mean()), abs=0.05
    )
    assert "costly-model" in [each.code for each in report.findings]
    assert torch.equal(uf.Report.load(tmp_path).certified, report.certified)
    assert "Certified accuracy" in uf.reporting.audit_page(report)
    assert json.loads(uf.reporting.tables.audit_json(report))["certified_accuracy"] == report.certified_accuracy
    assert uf.audit(smooth.net, x, y, uf.L2(0.2), effort="quick").certified_accuracy is None


def test_an_audit_with_no_radius_brackets_each_image():
    smooth, x, y, truth = linear_case(12)
    report = uf.audit(RandomizedSmoothing(smooth.net, draws=256), x, y, uf.L2(), effort="quick")
    assert (report.certified_radii <= truth.cpu()).all()
    assert (report.certified_radii <= report.radii).all()
    assert "Certified at" in uf.reporting.audit_page(report)
