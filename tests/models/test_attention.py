import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE
from hypothesis import given
from hypothesis import strategies as st

import unfooled as uf
from unfooled.data.cluttered_mnist import scatter
from unfooled.models import RecurrentAttention
from unfooled.models.attention import Retina
from unfooled.training import Reinforce


@given(st.integers(1, 3), st.integers(4, 14), st.integers(4, 14), st.integers(1, 9), st.integers(1, 4))
def test_the_retina_is_plain_slicing_and_pooling(channels, height, width, patch, scales):
    torch.manual_seed(0)
    images = torch.rand(2, channels, height, width)
    corners = torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1], [3, -3]])
    locations = torch.cat([corners.expand(2, -1, -1), torch.rand(2, 3, 2) * 2 - 1], 1)
    glimpses, padded = Retina(images, patch, scales)(locations), F.pad(images, [100] * 4)
    for image, places, seen in zip(padded, locations, glimpses, strict=True):
        for place, glimpse in zip(places.clamp(-1, 1).tolist(), seen, strict=True):
            down, across = (100 + int((p + 1) / 2 * (n - 1) + 0.5) for p, n in zip(place, (height, width), strict=True))
            patches = []
            for side in (patch * 2**scale for scale in range(scales)):
                top, left = down - side // 2, across - side // 2
                patches.append(F.avg_pool2d(image[:, top : top + side, left : left + side], side // patch))
            torch.testing.assert_close(glimpse, torch.stack(patches).flatten())


def test_a_smooth_glimpse_is_the_plain_one_at_whole_pixels_and_has_true_gradients():
    torch.manual_seed(0)
    images = torch.rand(1, 2, 9, 9, dtype=torch.float64, requires_grad=True)
    whole = torch.tensor([[[-1, 1], [0.25, -0.5]]], dtype=torch.float64)
    torch.testing.assert_close(Retina(images, 3, 2)(whole, smooth=True), Retina(images, 3, 2)(whole))
    between = (whole * 0.83).requires_grad_()
    assert torch.autograd.gradcheck(lambda x, at: Retina(x, 3, 2)(at, smooth=True), (images, between))


def test_rollouts_are_sampled_in_eval_mode_and_averaged():
    torch.manual_seed(0)
    net, x = RecurrentAttention((3, 20, 31), 4, spread=0.5).eval().to(DEVICE), torch.rand(50, 3, 20, 31, device=DEVICE)
    variation = []
    for net.rollouts in 1, 25:
        variation.append((net(x) - net(x)).std())
    assert 0 < variation[1] < variation[0] / 3
    torch.testing.assert_close(net(x).exp().sum(1), torch.ones(50, device=DEVICE))


def test_only_reinforce_teaches_the_policy_and_only_the_baseline_loss_the_baseline():
    net, x, y = RecurrentAttention(), torch.rand(8, 1, 28, 28), torch.arange(8)
    Reinforce(policy_weight=0)(net, x, y).backward()
    assert not net.policy.weight.grad.any()
    assert net.baseline.weight.grad.any()
    Reinforce()(net, x, y).backward()
    assert net.policy.weight.grad.any()


def test_the_policy_learns_where_to_look():
    """The class is written in one corner, which a random look seldom finds."""
    y = torch.arange(1200) % 2
    x = torch.zeros(1200, 1, 16, 16)
    x[:, 0, 9:, 9:] = 0.5 + 0.5 * y[:, None, None]
    accuracies = []
    for random_looks in False, True:
        net = uf.models.build(
            "attention",
            shape=(1, 16, 16),
            classes=2,
            glimpses=1,
            patch=2,
            scales=1,
            rollouts=1,
            spread=0.3,
            random_looks=random_looks,
        )
        uf.train(net, (x, y), Reinforce(policy_weight=1), epochs=12, batch_size=32, learning_rate=0.01, device=DEVICE)
        accuracies.append(uf.training.accuracy(net, uf.data.Split(x, y).to(DEVICE)))
    assert accuracies[0] > 0.85 > 0.7 > accuracies[1]


def test_views_reach_the_image_and_one_of_them_the_policy():
    net, x = RecurrentAttention(scales=3).eval(), torch.rand(4, 1, 28, 28, requires_grad=True)
    gradients = []
    for view in net.attack_views().values():
        torch.manual_seed(0)
        net.where.weight.data.zero_()  # so that a location matters only through what is seen there
        gradients.append(torch.autograd.grad(view(x)[:, 0].sum(), [x, net.policy.bias]))
    assert all((pixels != 0).all() for pixels, _ in gradients)
    assert [bool(policy.any()) for _, policy in gradients] == [False, True]


@pytest.mark.parametrize("rule", [rule for rule in uf.feedback.RULES if rule != "dfa"])
def test_it_learns_by_a_feedback_rule_and_comes_back_whole(rule, digits, tmp_path):
    net = uf.feedback.convert(uf.models.build("attention", glimpses=2, rollouts=1, spread=0.07), rule)
    history = uf.train(net, digits, epochs=3, augment=False, device=DEVICE)
    assert history.best.validation_accuracy > 0.6
    assert history.alignments[-1].angles["gates"] > 1
    net.rollouts = 3
    uf.save(net, tmp_path / "net")
    loaded = uf.load(tmp_path / "net").to(DEVICE)
    assert loaded.settings == net.settings
    assert torch.equal(*(uf.predict(each, digits.test[:5].images, seed=0) for each in (loaded, net)))


def test_what_it_cannot_do_is_refused():
    with pytest.raises(uf.InputError, match="can't learn by dfa"):
        uf.feedback.convert(RecurrentAttention(), "dfa")
    with pytest.raises(uf.InputError, match="limits"):
        RecurrentAttention(scales=10**9)


def test_the_papers_settings_are_a_preset(digits):
    recipe = uf.train(RecurrentAttention(rollouts=1), digits, preset="paper", steps=3).recipe
    assert (recipe.optimizer, recipe.batch_size, recipe.anneal) == ("sgd", 32, False)
    assert uf.training.paper_recipe(RecurrentAttention(), digits).steps == 100_000


def test_scattered_digits_are_whole_and_lie_anywhere(digits):
    moved, cluttered = (scatter(digits.test, scraps, seed=0).pixels for scraps in (0, 4))
    assert moved.shape == (1000, 1, 60, 60)
    assert torch.equal(moved.sum((1, 2, 3)), digits.test.pixels.sum((1, 2, 3)))
    assert (moved.sum((0, 1))[10:50, 10:50] > 0).all()
    assert (cluttered >= moved).all()
    assert cluttered.sum() > 1.3 * moved.sum()
