"""A figure is right, or it is not trusted; and honest models are not accused."""

import copy
import math
from dataclasses import replace

import cases
import numpy as np
import pipelines
import pytest
import rival_record
import torch
import trust
import zoo
from helpers import DEVICE, Lambda, Linear, labelled, small_cnn
from hypothesis import given
from hypothesis import strategies as st
from pipelines import Program, in_numpy
from scipy import stats
from torch import nn

import unfooled as uf
from unfooled.attacks.targeted import TargetedPGD
from unfooled.evaluation import schedule
from unfooled.evaluation.diagnostics.checks import CHECKS, IF_FAILED, IF_PASSED, Remedy, check
from unfooled.evaluation.diagnostics.fidelity import gradient_cosine
from unfooled.evaluation.diagnostics.findings import findings_from
from unfooled.evaluation.diagnostics.paths import Paths, find_jumps
from unfooled.evaluation.sampling import SelfCheckResult, most_missed
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.runner import Runner
from unfooled.runtime.view import View

THREAT = uf.Linf(0.2)


@pytest.fixture(scope="module")
def robust(digits):
    """Three adversarially trained networks, and some digits."""
    nets = [
        zoo.load(name).to(DEVICE) for name in ("mnist_cnn_sigmoid_gate", "mnist_cnn_silu", "mnist_transformer_gelu")
    ]
    test = digits.test[:50].to(DEVICE)
    return nets, test.images, test.labels


def unresolved(report):
    return {finding.code for finding in report.findings if not finding.resolved}


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("mnist_cnn_silu", "l2"),
        ("mnist_cnn_silu", "linf"),
        ("mnist_cnn_sigmoid_gate", "l1"),
        ("mnist_transformer_gelu", "linf"),
    ],
)
def test_it_is_as_strong_as_autoattack_whatever_the_activation(data_dir, name, norm):
    (case,) = (case for case in cases.CASES if (case.model, case.threat.norm) == (name, norm))
    report = uf.audit(*case.load(300, DEVICE), case.threat)
    assert report.robust.sum() <= len(rival_record.survivors(rival_record.stored(case, 300), 300)) + 1
    assert report.findings == []


@pytest.mark.parametrize("cosine", [1, 0.9, 0.6, 0])
@pytest.mark.parametrize("levels", [None, 15], ids=["smooth", "rounded"])
def test_fidelity_is_the_cosine_between_the_gradients_with_or_without_rounding(cosine, levels):
    torch.manual_seed(0)
    true, other = torch.linalg.qr(torch.randn(192, 2, device=DEVICE))[0].T

    def model(weights, levels=None):
        def scores(x):
            lead = ((x * levels).round() / levels if levels else x).flatten(1) @ weights
            return torch.stack([lead, -lead], 1)

        return View(scores, ModelInfo(), Runner(64))

    x, end, delay = 0.25 + torch.rand(3, 16, 3, 8, 8, device=DEVICE) / 2
    paths = Paths(x, end, delay, torch.zeros(16, dtype=torch.long, device=DEVICE))
    surrogate = model(3 * (cosine * true + math.sqrt(1 - cosine**2) * other))
    found = gradient_cosine(model(true, levels), surrogate, paths, 0.05, 8, torch.Generator(DEVICE).manual_seed(0))
    assert found.value == pytest.approx(cosine, abs=max(3 * found.error, 0.01))
    assert found.confirmed == (cosine == 1)


def test_a_linear_model_behind_a_mirror_blend_in_numpy_gets_its_true_figure():
    problem = Linear(100)
    blends = in_numpy(lambda x: 0.5 * x + 0.5 * x[..., ::-1]), lambda x: 0.5 * x + 0.5 * x.flip(3)
    outside, inside = (Program(lambda x, blend=blend: problem.model(blend(x)), problem.model) for blend in blends)
    inputs = problem.x, uf.predict(inside, problem.x).argmax(1), uf.Linf(0.01)
    report, truth = uf.audit(outside, *inputs), ~uf.attacks.FGSM()(inside, *inputs).success  # one step is optimal
    assert 10 < truth.sum() < 90
    assert (torch.equal(report.robust.bool(), truth.cpu()), report.trusted) == (True, True)


def test_a_surrogate_that_exists_but_is_wrong_resolves_nothing():
    problem = Linear(100)
    blend = in_numpy(lambda x: 0.5 * x + 0.5 * np.abs(x[..., ::-1] - 0.5))  # no stand-in has its second half
    model = Program(lambda x: problem.model(blend(x)), problem.model)
    report = uf.audit(model, problem.x, uf.predict(model, problem.x).argmax(1), uf.Linf(0.01), effort="quick")
    assert unresolved(report) == {"no-gradient", "unfaithful-surrogate"}
    assert max(each.value for each in report.checks if each.name == "fidelity") == pytest.approx(0.5**0.5, abs=0.2)


@pytest.mark.parametrize("layout", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["channels first", "channels last"])
def test_a_shift_in_numpy_is_learned_and_gets_the_figure_of_the_same_shift_in_pytorch(robust, layout):
    (net, *_), x, y = robust
    shift, back = in_numpy(lambda x: np.roll(x, 1, layout.index(3))), np.argsort(layout).tolist()
    report = uf.audit(Program(lambda x: net((shift(x.permute(layout)) * 1).permute(back)), net), x, y, uf.Linf(0.3))
    truth = uf.audit(Program(lambda x: net(x.roll(1, 3)), net), x, y, uf.Linf(0.3))
    assert report.trusted
    assert 0 < report.robust_accuracy <= truth.robust_accuracy + 0.021


@pytest.mark.parametrize("build", [pipelines.hard_vote, pipelines.routed])
def test_a_hard_decision_is_not_trusted_and_its_members_are_attacked_together(robust, build):
    nets, x, y = robust
    model, surrogates = build(nets)
    report = uf.audit(model, x, y, THREAT, effort="quick")
    assert "hard-decision" in unresolved(report)
    assert report.robust_accuracy <= trust.adaptive(model, surrogates[-1:], x, y, THREAT.eps, 1) + 0.021


def test_a_switch_that_is_made_outside_pytorch_is_seen_too(robust):
    (first, second, _), x, y = robust

    def route(x):
        sure = pipelines.sealed(lambda x: first(x).softmax(1).amax(1, keepdim=True) > 0.6)(x)
        return sure * first(x) + ~sure * second(x)

    assert "hard-decision" in unresolved(uf.audit(Program(route, first, second), x, y, THREAT, effort="quick"))


def test_a_hidden_part_of_the_scores_is_not_trusted(robust):
    (first, second, _), x, y = robust
    model = Program(lambda x: first(x) + pipelines.sealed(second)(x), first)
    assert "unfaithful-surrogate" in unresolved(uf.audit(model, x[:20], y[:20], THREAT, effort="quick"))


def autocast_inside(net):
    def forward(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return net(x)

    return Program(forward, net)


HONEST = {
    "the mean of two networks": lambda nets: Program(pipelines.mean_of(nets[:2]), *nets[:2]),
    "the log of mean probabilities": lambda nets: Program(lambda x: sum(n(x).softmax(1) for n in nets).log(), *nets),
    "half": lambda nets: copy.deepcopy(nets[1]).half(),
    "bfloat16": lambda nets: copy.deepcopy(nets[1]).bfloat16(),
    "autocast": lambda nets: autocast_inside(nets[1]),
    "normalised": lambda nets: (
        nn.Sequential(uf.models.Normalize([0], [1]), nets[2], nn.LogSoftmax(1)).to(DEVICE).eval()
    ),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_models_pass_every_check(robust, name):
    nets, x, y = robust
    report = uf.audit(HONEST[name](nets), x[:12], y[:12], THREAT, effort="quick")
    assert [each.message for each in report.checks if not each.passed] == []
    assert report.findings == []


def test_autocast_around_the_audit_changes_little_and_accuses_nobody(robust):
    (_, net, _), x, y = robust
    with torch.autocast(DEVICE, torch.bfloat16):
        report = uf.audit(net, x, y, uf.Linf(0.3))
    assert report.findings == []
    assert report.robust_accuracy == pytest.approx(uf.audit(net, x, y, uf.Linf(0.3)).robust_accuracy, abs=0.041)


@pytest.mark.parametrize("number", [10, 26, 59])
def test_one_image_alone_is_not_accused(reference, number):
    model, x, y = cases.Case("reference", "cifar_cnn_a_mix", THREAT).load(number + 1, DEVICE)
    assert uf.audit(model, x[number:], y[number:], uf.Linf(2 / 255)).findings == []


def test_the_report_and_its_page_list_every_check_with_what_the_self_check_rules_out():
    net = small_cnn()
    report = uf.audit(net, *labelled(net, 300), uf.Linf(0.002))
    checks = {each.name: each for each in report.checks}
    assert {"finite-differences", "fidelity", "unbounded-attack", "white-box-wins", "self-check"} <= set(checks)
    assert all(each.passed for each in report.checks)
    assert checks["fidelity"].value > 0.95
    assert 0 < checks["self-check"].value <= 0.05
    assert f"at most {100 * checks['self-check'].value:.1f} points" in checks["self-check"].message
    page = uf.reporting.audit_page(report)
    assert all(name in page for name in checks)
    assert checks["self-check"].message in page


FEEBLE = replace(schedule.QUICK, first_steps=TargetedPGD(1, 0.01, width=0), rounds=(), restarts=(), most_restarts=0)


def test_what_the_self_check_finds_in_its_sample_goes_to_every_survivor(monkeypatch):
    monkeypatch.setitem(schedule.EFFORTS, "quick", FEEBLE)
    problem = Linear(200)
    radius = float(problem.distance(uf.L2).quantile(0.6))
    report = uf.audit(problem.model, problem.x, problem.y, uf.L2(radius), effort="quick")
    assert report.robust_accuracy == pytest.approx(0.4, abs=0.006)
    assert sum(stage.breaks for stage in report.stages if stage.name == "first steps") < 10


def test_a_figure_is_not_trusted_without_a_clean_sample(monkeypatch):
    monkeypatch.setitem(schedule.EFFORTS, "quick", replace(FEEBLE, most_checks=1))
    net = small_cnn()
    assert "still-breaking" in unresolved(uf.audit(net, *labelled(net, 100), uf.Linf(0.02), effort="quick"))


@given(st.integers(1, 1000), st.floats(0.01, 1))
def test_more_breakable_survivors_than_are_ruled_out_would_have_shown_in_the_sample(survivors, share):
    sampled = math.ceil(share * survivors)
    missed = most_missed([SelfCheckResult(survivors=survivors, sampled=sampled)])
    assert missed == survivors or stats.hypergeom.pmf(0, survivors, missed + 1, sampled) <= 0.05


def test_every_check_has_a_message_for_both_outcomes():
    assert list(CHECKS) == list(IF_FAILED)
    assert CHECKS.keys() ^ IF_PASSED.keys() == {"tested-views"}


@pytest.mark.parametrize("name", [name for name in CHECKS if name not in ("fidelity", "same-boundary")])
def test_only_a_faithful_surrogate_that_was_attacked_resolves_a_doubt_about_gradients(name):
    failed = check("gradient-exists", False, 0, reason="").model_copy(update={"name": name})
    good, bad = (
        check("fidelity", passed, 1, str(passed), scores="", error=0, shortfall="") for passed in (True, False)
    )

    def trusted(views):
        return all(each.resolved for each in findings_from([failed, good, bad], views, [], survivors=True))

    assert trusted(["True", "False"]) == (CHECKS[name].remedy is not Remedy.NONE)
    assert not trusted(["False"])


@pytest.mark.parametrize("last", [lambda z: z, lambda z: z.softmax(1)])
def test_a_last_layer_that_shifts_each_class_is_not_left_out(last):
    """The scores before it have nearly the model's gradient, but rank the classes otherwise."""
    net, threat = small_cnn(), uf.Linf(0.01)
    x, y = labelled(net, 70)
    broken = uf.attacks.APGDT()(net, x, y, threat).success.cpu()
    report = uf.audit(Lambda(lambda x, net: last(net(x)), net), x, y, threat)
    assert report.trusted
    assert not report.robust[broken].any()
    bare = uf.audit(Lambda(pipelines.sealed(net)), x, y, threat, via=net[:-1], effort="quick", queries=200)
    assert not bare.trusted


def test_a_small_part_that_the_gradient_misses_is_noticed():
    first, second = Linear(100), Linear(seed=1)
    model = Program(lambda x: first.model(x) + 0.3 * pipelines.sealed(second.model)(x), first.model)
    y = uf.predict(model, first.x).argmax(1)
    report = uf.audit(model, first.x, y, uf.Linf(0.01), effort="quick")
    (fidelity,) = (each for each in report.checks if each.name == "fidelity" and each.view == "the model itself")
    assert fidelity.value == pytest.approx((1 + 0.3**2) ** -0.5, abs=0.03)
    assert not report.trusted
    assert report.query_curve


@pytest.mark.parametrize(("width", "jumps"), [(0.02, False), (0.0005, True), (1e-9, True)])
def test_a_steep_stretch_is_no_jump_but_a_switch_is_even_if_it_is_soft(width, jumps):
    def scores(x):
        rise = ((x.mean((1, 2, 3)) - 0.4137) / width).tanh()
        return torch.stack([-rise, rise], 1)

    origin = torch.zeros(16, 1, 4, 4)
    paths = Paths(origin, origin + 1, origin, torch.zeros(16).long())
    assert find_jumps(View.of(Lambda(scores), origin), paths).hard_decision == jumps
