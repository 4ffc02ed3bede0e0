import json
import random

import numpy as np
import pipelines
import pytest
import torch
from common import reference_case
from helpers import DEVICE, Lambda, Linear, labelled, norm_of, small_cnn, snapshot
from torch import nn

import unfooled as uf
from unfooled.evaluation import schedule
from unfooled.threats import NORMS

THREAT = uf.Linf(0.01)


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize("kind", [uf.Linf, uf.L2, uf.L1])
@pytest.mark.parametrize("level", schedule.EFFORTS)
def test_it_finds_the_truth_of_a_linear_model(kind, level):
    problem = Linear(100)
    truth = problem.distance(kind)
    radii = [float(truth.quantile(share)) for share in (0.2, 0.7, 0.5)]
    report = uf.audit(problem.model, problem.x, problem.y, list(map(kind, radii)), effort=level)
    assert [point.accuracy for point in report.curve] == pytest.approx([1, 0.8, 0.5, 0.3], abs=0.011)
    assert report.robust[truth.cpu() > radii[1]].all()
    assert (report.radius, report.findings, report.trusted) == (radii[1], [], True)


@pytest.mark.parametrize("threat", [THREAT, uf.L2(0.1), uf.L1(0.4)], ids=str)
def test_the_examples_bear_the_report_out(threat):
    net = small_cnn()
    x, y = labelled(net, 70)
    y[:5] = (y[:5] + 1) % 4
    report = uf.audit(net, x, y, threat)
    assert norm_of(report.examples - x, type(threat)).max() <= threat.radius + 1e-5
    right = torch.cat([net(example[None]) for example in report.examples]).argmax(1) == y
    assert torch.equal(report.robust, right.float().cpu())
    assert report.clean_accuracy == 65 / 70
    assert report.interval[0] < report.robust_accuracy == int(right.sum()) / 70 < report.interval[1]
    assert sum(stage.breaks for stage in report.stages) == 65 - int(right.sum())
    assert report.robust.sum() <= (~uf.attacks.APGD()(net, x, y, threat).success).sum()


def test_more_radii_leave_the_headline_as_it_is():
    net = small_cnn()
    x, y = labelled(net, 70)
    assert torch.equal(uf.audit(net, x, y, THREAT).examples, uf.audit(net, x, y, [uf.Linf(0.005), THREAT]).examples)


def test_nothing_of_the_callers_changes_even_after_an_exception():
    net, calls = small_cnn(), []
    x, y = labelled(net)
    model = Lambda(lambda x, net: calls.append(len(x)) or net(x.mul_(1)), net).train()
    before, states = (
        snapshot(model),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    )
    assert codes(uf.audit(model, x, y, THREAT, batch_size=5)) == ["train-mode"]
    assert max(calls) <= 5

    def failing(x, net):
        calls.append(0)
        if calls.count(0) > 12:
            raise KeyboardInterrupt
        return net(x)

    model.function = failing
    with pytest.raises(KeyboardInterrupt):
        uf.audit(model, x, y, THREAT, keep_modes=True)
    assert snapshot(model) == before
    assert (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()) == states


def test_batch_statistics_at_test_time_are_a_finding():
    net = small_cnn()
    x, y = labelled(net, 30)
    net[1].train()
    before = snapshot(net)
    assert "batch-dependent" in codes(uf.audit(net, x, y, THREAT, keep_modes=True, effort="quick"))
    assert snapshot(net) == before


def test_keep_modes_keeps_dropout_on():
    net = small_cnn()
    model, (x, y) = nn.Sequential(nn.Dropout(0.1), net), labelled(net)
    assert codes(uf.audit(model, x, y, THREAT, keep_modes=True, effort="quick"))[0] == "random"


@pytest.mark.parametrize("classes", [2, 3, 1000])
def test_edges_one_image_all_wrong_and_radius_zero(classes):
    net = small_cnn(classes)
    x, y = labelled(net)
    assert uf.audit(net, x[:1], y[:1], uf.Linf(0.5)).robust_accuracy == 0
    assert uf.audit(net, x, (y + 1) % classes, THREAT).interval[0] == 0
    report = uf.audit(net, x, y, uf.Linf(0))
    assert report.robust_accuracy == 1
    assert torch.equal(report.examples, x)


@pytest.mark.parametrize("precision", [torch.float64, torch.bfloat16])
def test_other_precisions(precision):
    x, y = labelled(small_cnn(), 50)
    expected = uf.audit(small_cnn(), x, y, THREAT).robust_accuracy
    assert uf.audit(small_cnn().to(precision), x, y, THREAT).robust_accuracy == pytest.approx(expected, abs=0.1)


def test_nan_is_never_correct():
    net = small_cnn()
    x, y = labelled(net, 40)
    report = uf.audit(Lambda(lambda x, net: net(x) + (x[:, :1, 0, 0] - 0.3).sqrt() * 0, net), x, y, THREAT)
    assert not report.robust[x[:, 0, 0, 0].cpu() < 0.3].any()
    assert "nan-scores" in codes(report)
    with pytest.raises(uf.InputError, match="NaN for every clean image"):
        uf.audit(Lambda(lambda x, net: net(x) * torch.nan, net), x, y, THREAT)


@pytest.mark.parametrize("level", schedule.EFFORTS)
def test_a_coin_scores_one_half_at_every_effort(level):
    coin = Lambda(lambda x: torch.randn(len(x), 2, device=x.device))
    report = uf.audit(coin, torch.rand(100, 1, 4, 4, device=DEVICE), [0, 1] * 50, uf.Linf(0.3), effort=level)
    assert report.robust_accuracy == pytest.approx(0.5, abs=0.04)
    assert report.interval[1] - report.interval[0] > 0.19  # over 100 images, however many draws
    assert "random" in codes(report)


def test_randomness_that_shows_only_near_the_boundary_is_found():
    own = torch.Generator().manual_seed(0)  # a draw from the global one would give it away at once

    def wavering(x):
        lead = x.mean((1, 2, 3)) - 0.5
        lead = torch.where(lead < 0.02, lead + torch.randn(len(x), generator=own), lead)
        return torch.stack([lead, -lead], 1)

    report = uf.audit(Lambda(wavering), torch.full((200, 1, 4, 4), 0.6), [0] * 200, uf.Linf(0.1))
    assert "random" in codes(report)
    assert report.robust_accuracy == pytest.approx(0.5, abs=0.04)


def test_a_time_limit_returns_the_best_so_far_and_says_so():
    net = small_cnn()
    x, y = labelled(net, 70)
    report = uf.audit(net, x, y, THREAT, time_limit=1e-6)
    assert (report.complete, report.trusted, codes(report)) == (False, False, ["time-limit"])
    assert report.robust_accuracy == report.clean_accuracy == 1


@pytest.mark.parametrize(
    ("name", "norm"), [("cifar_cnn_a_mix", "linf"), ("mnist_cnn_a_adv", "linf"), ("mnist_cnn_a_adv", "l2")]
)
def test_it_is_as_strong_as_autoattack_on_published_models(reference, name, norm):
    (case,) = (
        c for c in json.loads((reference / "autoattack.json").read_text()) if (c["model"], c["norm"]) == (name, norm)
    )
    report = uf.audit(*reference_case(reference, name, case["images"], DEVICE), NORMS[norm](case["eps"]))
    assert report.robust.sum() <= (case["robust"] / 2 if norm == "l2" else case["robust"] + case["images"] / 500)
    assert report.findings == []


def test_two_attacks_that_each_break_a_different_half_leave_nothing():
    def by_row(row):
        return Lambda(lambda x: torch.stack([x[:, 0, row].mean(1) - 0.5, 0.5 - x[:, 0, row].mean(1)], 1))

    def whole(x):  # the darker of two rows decides, and no gradient says which
        lead = torch.tensor(x.detach()[:, 0, :2].mean(2).amin(1).tolist()) - 0.5
        return torch.stack([lead, -lead], 1).sign().to(x)

    x, y = torch.full((20, 1, 4, 64), 0.9, device=DEVICE), [0] * 20
    x[:10, 0, 0] = x[10:, 0, 1] = 0.595
    (model := Lambda(pipelines.sealed(whole))).attack_views = lambda: {"first": by_row(0), "second": by_row(1)}
    halves = [uf.attacks.FGSM()(model, x, y, uf.Linf(0.1), via=view).success for view in model.attack_views().values()]
    assert [int(half.sum()) for half in halves] == [10, 10]
    report = uf.audit(model, x, y, uf.Linf(0.1))
    assert report.robust_accuracy == 0
    assert {stage.name.rpartition(" ")[2] for stage in report.stages if stage.breaks} == {"first", "second"}


def test_the_cost_does_not_grow_with_the_number_of_classes():
    reports = [uf.audit(net, *labelled(net, 100), uf.Linf(0.002)) for net in map(small_cnn, (10, 1000))]
    few, many = ((report.forward_passes + report.backward_passes) / report.robust.sum() for report in reports)
    assert many < 3 * few


def test_a_random_models_saved_examples_score_as_reported(tmp_path):
    net = small_cnn()
    model, (x, y) = Lambda(lambda x, net: net(x + 0.03 * torch.randn_like(x)), net), labelled(net, 70)
    report = uf.audit(model, x, y, THREAT, out=tmp_path)
    again = [uf.predict(model, uf.Report.load(tmp_path).examples, seed=seed).argmax(1) == y for seed in range(32)]
    assert torch.stack(again).float().mean().item() == pytest.approx(report.robust_accuracy, abs=0.02)
