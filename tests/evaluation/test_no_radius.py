"""The audit with no radius finds each image's smallest adversarial example."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, Linear, labelled, norm_of, small_cnn, snapshot

import unfooled as uf
from unfooled.evaluation import shard
from unfooled.evaluation.statistics import median_interval

LINEAR = Linear(count=40, shape=(1, 16, 16))


def ratios(report, kind, mask=None):
    return report.radii.double() / LINEAR.distance(kind, mask).cpu()[: len(report.radii)]


@pytest.mark.parametrize("mask", [None, torch.ones(16, 16).triu().bool()], ids=["whole", "masked"])
@pytest.mark.parametrize("kind", [uf.Linf, uf.L2, uf.L1, uf.L0, uf.Patch])
def test_radii_are_a_linear_models_distances(kind, mask):
    report = uf.audit(LINEAR.model, LINEAR.x, LINEAR.y, kind(mask=mask))
    assert 1 - 1e-4 <= ratios(report, kind, mask).min() <= ratios(report, kind, mask).median() <= 1.002
    assert ratios(report, kind, mask).max() <= 1.02
    torch.testing.assert_close(norm_of(report.examples - LINEAR.x, kind).cpu(), report.radii.double())
    assert (torch.cat([LINEAR.model(each[None]) for each in report.examples]).argmax(1) != LINEAR.y).all()
    assert (report.findings, report.checks[-1].name, report.trusted) == ([], "self-check", True)


def test_the_curve_is_that_of_audits_at_fixed_radii(checkpoint, digits):
    net, test = uf.load(checkpoint), digits.test[:100]
    report = uf.audit(net, test.images, test.labels, uf.Linf())
    radii = [float(f"{each:.2g}") for each in report.radii.quantile(torch.tensor([0.25, 0.5, 0.75]))]
    fixed = uf.audit(net, test.images, test.labels, [uf.Linf(each) for each in radii])
    for radius in radii:
        assert report.accuracy_at(radius) == pytest.approx(fixed.accuracy_at(radius), abs=0.0101)
    assert report.accuracy_at(0) == report.clean_accuracy == fixed.accuracy_at(0)
    assert [point.accuracy for point in report.curve] == [report.accuracy_at(point.radius) for point in report.curve]
    assert report.accuracy_at(report.radii.max()) == 0
    assert report.accuracy_at(report.median_radius) <= report.clean_accuracy / 2
    assert sum(each.breaks for each in report.stages) == sum(map(bool, report.found_by)) == report.clean.sum()
    with pytest.raises(uf.InputError, match="covers the radii 0, "):
        fixed.accuracy_at(0.9)


def test_misclassified_images_have_radius_zero_and_unbreakable_ones_infinity(tmp_path):
    x = torch.rand(6, 1, 4, 4, generator=torch.Generator().manual_seed(0)).to(LINEAR.x) / 2
    net, y = (
        Lambda(lambda x: torch.stack([0.9 + 0 * x[:, 0, 0, 0], x[:, 0, 0, 0]], 1)),
        torch.tensor([1, 0, 0, 0, 0, 0]),
    )
    masks = torch.ones(6, 4, 4)
    masks[1, 0, 0] = 0
    uf.audit(net, x, y, uf.L2(mask=masks)).save(tmp_path)
    report = uf.Report.load(tmp_path)
    assert report.radii[:2].tolist() == [0, math.inf]
    torch.testing.assert_close(report.radii[2:], 0.9 - x[2:, 0, 0, 0].cpu(), rtol=2e-3, atol=0)
    assert torch.equal(report.examples[:2], x[:2].cpu())
    assert (report.robust.tolist(), report.radius, report.found_by[:2]) == ([0, 1, 0, 0, 0, 0], None, [None, None])
    assert "median radius" in repr(report)


@pytest.mark.parametrize("classes", [2, 1000])
def test_one_image_and_none_right(classes):
    net = small_cnn(classes)
    (x, y), before = labelled(net, 1), snapshot(net)
    assert 0 < uf.audit(net, x, y, uf.L2()).median_radius < math.inf
    wrong = uf.audit(net, x, (y + 1) % classes, uf.L2())
    assert (wrong.median_radius, wrong.accuracy_at(1)) == (0, 0)
    assert "none of the images right" in uf.reporting.audit_page(wrong)
    assert snapshot(net) == before


def test_half_precision_does_not_raise_the_curve(checkpoint, digits):
    net, test = uf.load(checkpoint), digits.test[:30]
    full = uf.audit(net, test.images, test.labels, uf.Linf(), effort="quick")
    half = uf.audit(net.bfloat16(), test.images, test.labels, uf.Linf(), effort="quick")
    assert (half.radii / full.radii).nanmedian() < 1.025


MASKED = {
    "saturated": lambda x, net: 1000 * net(x),
    "probabilities": lambda x, net: F.one_hot(net(x).argmax(1), 2).float(),
    "no-gradient": lambda x, net: net(x.detach()),
}


@pytest.mark.parametrize("code", MASKED)
def test_a_masked_gradient_is_found_and_changes_no_radius(code):
    report = uf.audit(Lambda(MASKED[code], LINEAR.model), LINEAR.x, LINEAR.y, uf.Linf())
    assert (code in [each.code for each in report.findings], report.trusted) == (True, True)
    assert 1 - 1e-4 <= ratios(report, uf.Linf).min() <= ratios(report, uf.Linf).median() <= 1.005


@pytest.mark.parametrize(("gives", "most"), [("scores", 1.15), ("decisions", 1.3)])
def test_a_model_that_can_only_be_queried_keeps_to_its_budget_and_is_not_trusted(gives, most):
    first, second = torch.randn(2, 192, 40, generator=torch.Generator().manual_seed(0)).to(LINEAR.x)
    net, queries = Lambda(lambda x: ((x.flatten(1) - 0.5) @ first).abs() @ second[:40, :4]), []

    def remote(a):
        queries.append(len(a))
        scores = (
            abs((np.asarray(a.tolist()).reshape(len(a), -1) - 0.5) @ first.cpu().numpy())
            @ second[:40, :4].cpu().numpy()
        )
        return scores if gives == "scores" else scores.argmax(1)

    inputs = *labelled(net, 20), uf.L2()
    report, truth = uf.audit(remote, *inputs, queries=3000), uf.audit(net, *inputs)
    assert sum(queries) <= 20 * 3000
    assert torch.equal(net(report.examples).argmax(1).cpu(), report.predictions)
    assert (report.predictions != report.labels).all()
    assert 0.98 <= (report.radii / truth.radii).median() <= most
    assert not report.trusted


def test_a_random_models_radius_is_where_most_draws_are_fooled():
    noisy = Lambda(lambda x, net: net(x + 0.01 * torch.randn_like(x)), LINEAR.model)
    report = uf.audit(noisy, LINEAR.x[:20], LINEAR.y[:20], uf.L2())
    assert 0.95 <= ratios(report, uf.L2).median() <= 1.1
    assert ([each.code for each in report.findings], report.trusted) == (["random"], True)


def test_a_stage_of_ones_own_runs_at_fixed_radii():
    class Brightening(uf.evaluation.Stage):
        def run(self, state):
            state.judge.offer(state.judge.indices, state.judge.images + 1)

    # The answer changes once all pixels have risen by 0.05, which no gradient shows.
    x = torch.full((4, 1, 6, 6), 0.5).to(LINEAR.x)
    net = Lambda(lambda x: torch.stack([x[:, 0, 0, 0] - 0.1, 9.0 * (x.amin((1, 2, 3)) > 0.55).detach()], 1))
    report = uf.audit(net, x, torch.zeros(4).long(), uf.Linf(), extra_stages=[Brightening()], effort="quick")
    assert 0.05 <= report.radii.min() <= report.radii.max() <= 0.06


def test_a_killed_run_resumes_to_the_same_radii(tmp_path, monkeypatch):
    monkeypatch.setattr("unfooled.evaluation.subject.shard_size", lambda _: 8)
    inputs, run, shards = (LINEAR.model, LINEAR.x, LINEAR.y, uf.L2()), shard.ShardAudit.run, []

    def dying(*arguments):
        shards.append(1)
        if len(shards) == 2:
            raise SystemError
        return run(*arguments)

    unbroken = uf.audit(*inputs, corruptions=True)
    monkeypatch.setattr(shard.ShardAudit, "run", dying)
    with pytest.raises(SystemError):
        uf.audit(*inputs, corruptions=True, out=tmp_path)
    resumed = uf.audit(*inputs, corruptions=True, out=tmp_path)
    assert resumed.model_dump(exclude={"seconds"}) == unbroken.model_dump(exclude={"seconds"})
    assert len(shards) == 4


def test_a_time_limit_gives_the_radii_so_far_and_no_trust():
    report = uf.audit(LINEAR.model, LINEAR.x, LINEAR.y, uf.L2(), time_limit=1e-3)
    assert (report.complete, report.trusted) == (False, False)
    assert ratios(report, uf.L2).min() >= 1 - 1e-4


def test_the_medians_interval_is_the_textbook_one():
    assert median_interval(torch.arange(1.0, 101)) == (40, 61)
    assert median_interval(torch.arange(1.0, 6)) == (0, math.inf)
