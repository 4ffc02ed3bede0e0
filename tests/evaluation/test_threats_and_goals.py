"""The audit with masks, unions, L0, patches and goals, against closed forms and an independent check."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, Lambda, Linear, labelled, meets, small_cnn, within
from scipy.optimize import linprog

import unfooled as uf
from unfooled.attacks.square import search_by_scores

LINEAR = Linear(count=60, shape=(1, 16, 16))  # one pixel does little to it
MASKS = {
    "none": None,
    "shared": torch.ones(16, 16).triu().bool(),
    "own": torch.rand(60, 1, 16, 16, generator=torch.Generator().manual_seed(0)) < 0.7,
}


def halfway(distances):
    """A radius near the median that no image is near or, for pixels, the median."""
    ordered = distances.sort().values[len(distances) // 3 : 2 * len(distances) // 3]
    if (ordered == ordered.round()).all():
        return float(ordered.median())
    widest = int(ordered.diff().argmax())
    return float(ordered[widest : widest + 2].mean())


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", [uf.Linf, uf.L2, uf.L1, uf.L0, uf.Patch])
def test_the_audit_and_pgd_reach_a_linear_models_optimum(kind, mask):
    problem, distances = LINEAR, LINEAR.distance(kind, MASKS[mask])
    threat = kind(halfway(distances), mask=MASKS[mask])
    inputs, robust = (problem.model, problem.x, problem.y, threat), distances > threat.radius
    report, result = uf.audit(*inputs), uf.attacks.PGD(100)(*inputs)
    assert 0 < robust.sum() < len(robust)
    assert torch.equal(report.robust.bool(), robust.cpu())
    assert torch.equal(~result.success, robust)
    assert (report.findings, report.trusted) == ([], True)
    assert within(report.examples, problem.x, threat).all()
    assert report.mask is None if mask == "none" else report.mask.share == pytest.approx(MASKS[mask].float().mean())


def test_a_union_is_the_worst_of_its_members_and_reports_each_alone():
    problem, kinds = LINEAR, (uf.Linf, uf.L2, uf.L0, uf.Patch)
    threats = [kind(halfway(problem.distance(kind))) for kind in kinds]
    alone = torch.stack([problem.distance(type(each)) > each.radius for each in threats]).cpu()
    inputs = problem.model, problem.x, problem.y
    report = uf.audit(*inputs, [*threats, threats[0].scaled(0.5)])
    assert torch.equal(torch.stack([part.robust for part in report.parts]).bool(), alone)
    assert torch.equal(report.robust.bool(), alone.all(0))
    assert torch.equal(~uf.attacks.PGD(100)(*inputs, threats).success.cpu(), alone.all(0))
    assert within(report.examples, problem.x, threats).all()
    assert torch.equal(problem.model(report.examples).argmax(1).cpu() == report.labels, report.robust.bool())
    assert ((report.radii <= 1 + 1e-5) == (report.robust == 0)).all()
    assert report.parts[0].curve[1].accuracy == int((problem.distance(uf.Linf) > threats[0].radius / 2).sum()) / 60
    assert (report.trusted, str(report.threat)) == (True, " or ".join(map(str, threats)))


def test_a_union_refuses_one_step_size_and_a_radius_for_each_image_in_training():
    problem, union = Linear(2), [uf.Linf(0.1), uf.L2(0.5)]
    with pytest.raises(uf.InputError, match="One step_size"):
        uf.attacks.PGD(step_size=0.01)(problem.model, problem.x, problem.y, union)
    with pytest.raises(uf.InputError, match="One step_size"):
        uf.training.PGDTraining(union, step_size=0.01)
    with pytest.raises(uf.InputError, match="one radius for all images"):
        uf.training.PGDTraining([uf.Linf(0.1), uf.L2(torch.tensor([0.1, 0.2]))])


def test_two_threats_that_each_break_a_different_half_leave_nothing():
    x = torch.full((8, 1, 2, 2), 0.5, device=DEVICE)
    x[:4, 0, 0, 0], x[4:, 0, 1, 1] = 0.85, 0.85
    net = Lambda(lambda x: torch.stack([0.9 + 0 * x[:, 0, 0, 0], x.amax((1, 2, 3))], 1))
    masks = torch.eye(4)[[0, 3]].view(2, 2, 2)
    report = uf.audit(net, x, torch.zeros(8).long(), [uf.Linf(0.1, mask=mask) for mask in masks])
    assert ([part.robust_accuracy for part in report.parts], report.robust_accuracy) == ([0.5, 0.5], 0)


def nearest_by_linear_programs(net, x, sets):
    """For each image, the L∞ distance to the nearest of its `sets`: lists of pairs (higher class, lower class)."""
    weights, size, distances = net[1].weight.detach().double().cpu(), x[0].numel(), []
    box = torch.cat([torch.cat([torch.eye(size), -torch.eye(size)]), -torch.ones(2 * size, 1)], 1).double()
    for image, scores, choices in zip(x.flatten(1).cpu(), net(x).detach().double().cpu(), sets, strict=True):
        found = []
        for pairs in choices:
            high, low = torch.tensor(pairs).T
            rows = torch.cat([F.pad(weights[low] - weights[high], (0, 1)), box])
            limits = F.pad(scores[high] - scores[low], (0, 2 * size))
            bounds = [*zip((-image).tolist(), (1 - image).tolist(), strict=True), (0, None)]
            found.append(linprog([0] * size + [1], rows.numpy(), limits.numpy(), bounds=bounds).fun or float("inf"))
        distances.append(min(found))
    return torch.tensor(distances)


CLASSES = range(5)
GOALS = {
    "targeted": lambda y: [[((y + 1) % 5, other) for other in CLASSES if other != (y + 1) % 5]],
    "top-2": lambda y: [[(a, y), (b, y)] for a in CLASSES for b in CLASSES if a < b and y not in (a, b)],
    "undetected": lambda y: [[(other, y), (other, 4)] for other in CLASSES if other not in (y, 4)],
}


@pytest.mark.parametrize("goal", GOALS)
def test_goals_reach_the_optimum_of_a_linear_program(goal):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)).eval().to(DEVICE)
    x = torch.rand(40, 3, 4, 4).to(DEVICE)
    net[1].bias.data -= net(x).mean(0).detach()
    x, y = (each[net(x).argmax(1) != 4] for each in (x, net(x).argmax(1)))
    options = {"targeted": {"targets": (y + 1) % 5}, "top-2": {"top_k": 2}, "undetected": {"abstain": 4}}[goal]
    truth = nearest_by_linear_programs(net, x, [GOALS[goal](label) for label in y.tolist()])
    fixed, smallest = (uf.audit(net, x, y, uf.Linf(radius), **options) for radius in (halfway(truth), None))
    assert torch.equal(fixed.robust.bool(), truth > halfway(truth))
    assert torch.equal(meets(net(fixed.examples), y, **options).cpu(), fixed.robust == 0)
    assert meets(net(smallest.examples), y, **options).all()
    assert (smallest.radii >= truth * (1 - 1e-4)).all()
    assert (smallest.radii / truth).median() < 1.01
    assert (smallest.radii / truth).max() < 1.05
    assert (fixed.trusted, smallest.trusted) == (True, True)


@pytest.mark.parametrize("radius", [0.004, None])
def test_an_image_that_is_wrong_as_it_is_is_never_robust(radius):
    net = small_cnn()
    x, answers = labelled(net, 40)
    y = torch.where(answers == 3, 0, answers)  # class 3 then rejects some, or is a wrong answer that is not the target
    for options in {"abstain": 3}, {"targets": 1}:
        report = uf.audit(net, x, y, uf.Linf(radius), **options)
        wrong = (answers == 3).cpu()
        assert wrong.any()
        assert not report.robust[wrong].any()
        assert not report.radii[wrong].any()
        assert torch.equal(report.examples[wrong], x[wrong])
        assert report.robust_accuracy <= report.clean_accuracy < 1
    assert report.robust[report.labels == 1].all()  # reaching its own class harms no image


def test_clean_accuracy_follows_top_k():
    net = small_cnn()
    x, _ = labelled(net, 30)
    second = net(x).topk(2).indices[:, 1]
    assert uf.audit(net, x, second, uf.Linf(0), top_k=2, effort="thorough").clean_accuracy == 1


def test_a_detector_that_hides_its_gradient_is_seen_through():
    torch.manual_seed(0)
    net, detector = small_cnn(), torch.nn.Linear(192, 1).to(DEVICE)
    x, y = labelled(net, 40)

    def guarded(hidden):
        def scores(x, net, detector):
            alarm = 3 * detector(x.flatten(1) - 0.5)
            return torch.cat([net(x), (alarm.detach() if hidden else alarm) + 0.3], 1)

        return Lambda(scores, net, detector)

    honest, hiding = (uf.audit(guarded(hidden), x, y, uf.Linf(0.01), abstain=4) for hidden in (False, True))
    assert (honest.findings, hiding.trusted) == ([], True)
    assert [each.code for each in hiding.findings] == ["false-gradient"]
    assert hiding.robust_accuracy <= honest.robust_accuracy


@pytest.mark.parametrize("threat", [uf.L0(2), uf.Patch(2), uf.Linf(0.03, mask=MASKS["shared"])], ids=str)
def test_without_gradients_the_new_threats_are_searched_by_queries(threat):
    problem, (weight, bias) = LINEAR, (each.detach().cpu().numpy() for each in LINEAR.model.parameters())
    report = uf.audit(
        lambda a: np.asarray(a.tolist()).reshape(len(a), -1) @ weight.T + bias,
        problem.x[:30],
        problem.y[:30],
        threat,
        queries=1500,
    )
    truth = (problem.distance(type(threat), threat.mask) > threat.radius)[:30].float().mean()
    assert truth - 1e-6 <= report.robust_accuracy <= truth + 0.1
    assert within(report.examples, problem.x[:30], threat).all()


@pytest.mark.parametrize("threat", [uf.L0(2), uf.Patch(2), uf.Linf(0.03, mask=MASKS["own"])], ids=str)
def test_the_self_checks_black_box_search_finds_most_examples(threat):
    class Searching(uf.attacks.Attack):
        def run(self, job):
            search_by_scores(job, job.judge_clean(), 2000)

    problem = LINEAR
    breakable = problem.distance(type(threat), threat.mask) <= threat.radius
    success = Searching()(problem.model, problem.x, problem.y, threat).success
    assert not (success & ~breakable).any()
    assert success.sum() >= 0.8 * breakable.sum() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 4}, "every label is among them"),
        ({"top_k": 0}, "top_k"),
        ({"abstain": 4}, "classes are 0 to 3"),
        ({"targets": 7}, "targets range from 7"),
        ({"targets": 1, "abstain": 1}, "also the class for abstaining"),
        ({"targets": 1, "top_k": 2}, "can't be combined"),
        ({"targets": [1, 2]}, "2 targets"),
    ],
)
def test_goals_that_do_not_fit_are_refused(options, message):
    net = small_cnn()
    for call in uf.audit, uf.attacks.PGD(2):
        with pytest.raises(uf.InputError, match=message):
            call(net, *labelled(net), uf.Linf(0.01), **options)


def test_top_k_needs_scores():
    net = small_cnn()
    with pytest.raises(uf.InputError, match="only its decision"):
        uf.audit(
            Lambda(lambda x, net: F.one_hot(net(x).argmax(1), 4).float(), net), *labelled(net), uf.L2(0.1), top_k=2
        )


def test_a_folder_is_not_resumed_with_another_mask_or_goal(tmp_path):
    net = small_cnn()
    inputs, mask = (net, *labelled(net)), torch.ones(8, 8).tril()
    first = uf.audit(*inputs, uf.Linf(0.01, mask=mask), top_k=2, out=tmp_path)
    assert uf.audit(*inputs, uf.Linf(0.01, mask=mask), top_k=2, out=tmp_path).seconds == first.seconds
    with pytest.raises(uf.InputError, match="another threat"):
        uf.audit(*inputs, uf.Linf(0.01, mask=mask.T), top_k=2, out=tmp_path)
    with pytest.raises(uf.InputError, match="another goal"):
        uf.audit(*inputs, uf.Linf(0.01, mask=mask), out=tmp_path)
