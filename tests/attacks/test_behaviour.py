"""What sets the attacks apart from each other."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, Linear, labelled, small_cnn
from torch import nn

import unfooled as uf
from unfooled.attacks import APGD, BIM, BPDA, EOT, FGSM, PGD, Boundary, Square
from unfooled.attacks.apgd import checkpoints
from unfooled.gradients import losses

THREAT = uf.Linf(0.03)


def test_bim_is_its_formula_and_returns_the_last_iterate():
    net = small_cnn()
    x, y = labelled(net)
    point = x
    for _ in range(10):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(net(point), y), point)
        point = (x + (point + 0.006 * gradient.sign() - x).clamp(-0.03, 0.03)).clamp(0, 1)
    assert ((BIM()(net, x, y, THREAT).examples - point).abs() > 1e-6).float().mean() < 0.01


@pytest.mark.parametrize("kind", [uf.Linf, uf.L2])
@pytest.mark.parametrize(("ours", "theirs"), [(FGSM(), "FastGradientAttack"), (BIM(), "BasicIterativeAttack")])
@pytest.mark.filterwarnings("ignore")
def test_fgsm_and_bim_give_the_examples_of_foolbox(kind, ours, theirs):
    foolbox, net = pytest.importorskip("foolbox"), small_cnn().double()
    x, y = labelled(net, 70)
    attack, wrapped = getattr(foolbox.attacks, kind.__name__ + theirs)(), foolbox.PyTorchModel(net, (0, 1), x.device)
    torch.testing.assert_close(
        ours(net, x.double(), y, kind(0.05)).examples, attack.run(wrapped, x.double(), y, epsilon=0.05)
    )


def test_steps_do_not_repair_an_image_that_was_wrong():
    def valley(x):  # wrong only near 0.5, and every step leaves that valley
        away = (x.mean((1, 2, 3)) - 0.5).abs()
        return torch.stack([away - 0.01, 0 * away], 1)

    result = FGSM()(Lambda(valley), x := torch.full((1, 1, 2, 2), 0.505), [0], uf.Linf(0.2))
    assert result.success.all()
    assert torch.equal(result.examples, x)


@pytest.mark.parametrize("attack", [PGD, APGD, Square])
def test_early_stop_can_be_turned_off(attack):
    net = small_cnn()
    x, y = labelled(net)
    early, full = (attack(steps=60, early_stop=stop)(net, x, y, uf.Linf(0.1)) for stop in (True, False))
    margins = [losses.margin_loss(net(result.examples), y).mean() for result in (early, full)]
    assert early.passes.forward < 60 * len(x) <= full.passes.forward
    assert margins[0] < margins[1]


def test_giving_up_saves_steps_on_images_out_of_reach():
    problem = Linear()
    quick, full = (PGD(give_up=flag)(problem.model, problem.x, problem.y, uf.Linf(0.01)) for flag in (True, False))
    assert torch.equal(quick.success, full.success)
    assert quick.passes.total < full.passes.total


def test_restarts_only_add_successes():
    net = small_cnn()
    x, y = labelled(net, 200)
    one, many = (Square(steps=5, restarts=count)(net, x, y, THREAT).success for count in (1, 8))
    assert many[one].all()
    assert many.sum() > one.sum()


def test_apgd_reviews_its_step_size_where_the_paper_does():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_boundary_goes_on_when_one_image_has_no_start():
    constant = Lambda(
        lambda x: torch.stack([x.mean((1, 2, 3)) - 0.3, 0.3 - x.mean((1, 2, 3)), -9 + 0 * x[:, 0, 0, 0]], 1)
    )
    x = torch.full((2, 1, 4, 4), 0.1)
    result = Boundary(steps=200)(constant, x, [1, 1], uf.L2(), targets=[0, 2])
    assert result.success.tolist() == [True, False]
    assert torch.equal(result.examples[1], x[1])


def test_nan_is_never_a_right_answer():
    x, y = labelled(small_cnn())
    assert PGD()(Lambda(lambda x: x.flatten(1) * torch.nan), x, y * 0, THREAT).success.all()


@pytest.mark.parametrize("part", ["0", {"0": nn.Identity()}])
def test_bpda_bridges_rounding(part):
    net = small_cnn()
    model, (x, y) = nn.Sequential(Lambda(lambda x: (x * 255).round() / 255), net), labelled(net, 50)
    view = BPDA(model, part)
    assert torch.equal(view(x), model(x))
    bare, masked = (PGD()(each, x, y, THREAT).success.sum() for each in (net, model))
    assert masked + 10 < bare - 2 <= PGD()(model, x, y, THREAT, via=view).success.sum()
    with pytest.raises(uf.InputError, match=r"Choose from: 0, .*1\.0"):
        BPDA(model, "jpeg")


def test_eot_finds_the_mean_gradient():
    problem = Linear()
    weights = lambda x: (torch.randn_like(x) * (x - x.detach())).flatten(1).sum(1, keepdim=True)  # noqa: E731
    model = Lambda(lambda x, net: net(x) + 0.5 * F.pad(weights(x), (0, 1)), problem.model)
    plain, single, mean = (
        FGSM()(model, problem.x, problem.y, uf.Linf(0.02), via=via).success.sum()
        for via in (problem.model, model, EOT(model, 1000))
    )
    assert single + 10 < plain - 3 <= mean


def test_transfer_is_judged_by_the_real_model():
    source, target = small_cnn(), small_cnn(seed=5)
    x, y = labelled(target, 40)
    result = BIM()(target, x, y, THREAT, via=source)
    assert torch.equal(result.examples, BIM()(source, x, y, THREAT).examples)
    assert torch.equal(result.success, target(result.examples).argmax(1) != y)


def test_a_random_model_is_not_broken_by_one_unlucky_draw():
    coin = Lambda(lambda x: torch.randn(len(x), 2) + 0 * x[:, 0, 0, :2])
    result = PGD(restarts=5)(coin, torch.rand(400, 1, 2, 2), [0] * 400, THREAT)
    assert 0.4 < result.success.float().mean() < 0.6
