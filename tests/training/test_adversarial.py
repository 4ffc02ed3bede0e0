import dataclasses

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, Lambda, Linear, labelled, small_cnn, within

import unfooled as uf
from unfooled.training import NFGSM, OBJECTIVES, TRADES, FreeTraining, PGDTraining, Recipe

THREAT = uf.Linf(0.1)


def quick(kind, threat=THREAT):
    fields = {field.name for field in dataclasses.fields(kind)}
    return kind(threat, **{name: 2 for name in ("steps", "replays") if name in fields})


def recording(net):
    seen = []
    return Lambda(lambda x, net: seen.append(x.detach().clone()) or net(x), net), seen


@pytest.fixture(scope="session")
def plain(digits, checkpoint):
    return uf.audit(uf.load(checkpoint), digits.test[:300].pixels, digits.test[:300].labels, THREAT)


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_it_makes_a_network_more_robust(kind, digits, plain):
    net, test = uf.models.build("cnn", width=8), digits.test[:300]
    history = uf.train(net, digits, quick(kind), epochs=4, learning_rate=5e-3, device=DEVICE)
    robust = uf.audit(net, test.pixels, test.labels, THREAT)
    assert robust.robust_accuracy > plain.robust_accuracy + 0.1
    assert history.best.robust_accuracy == max(epoch.robust_accuracy for epoch in history.epochs)


@pytest.mark.parametrize("kind", OBJECTIVES.values())
@pytest.mark.parametrize(
    ("name", "rule", "threat"),
    [
        ("attention", None, THREAT),
        ("attention", "sign", uf.L2(1)),
        ("resnet18", "dfa", uf.L1(5)),
        ("cnn", "fa-norm", THREAT),
    ],
)
def test_it_works_with_every_model_rule_and_norm(kind, name, rule, threat, digits):
    net = uf.models.build(name, shape=(1, 28, 28), **({"rollouts": 1} if name == "attention" else {"width": 2}))
    net = uf.feedback.convert(net, rule) if rule else net
    before = [parameter.detach().clone() for parameter in net.parameters()]
    data = dataclasses.replace(digits, train=digits.train[:16], validation=digits.validation[:2])
    uf.train(net, data, quick(kind, threat), steps=2, batch_size=8, weight_decay=0, smoothed=True, device=DEVICE)
    assert all(
        (now.cpu() != then).any() and now.isfinite().all() for now, then in zip(net.parameters(), before, strict=True)
    )


def test_pgd_training_reaches_the_worst_case_of_a_linear_model():
    problem = Linear()
    worst = (problem.x + 0.05 * problem.slope.sign().view_as(problem.x).float()).clamp(0, 1)
    loss = PGDTraining(uf.Linf(0.05))(problem.model, problem.x, problem.y)
    torch.testing.assert_close(loss, F.cross_entropy(problem.model(worst), problem.y))


def test_trades_is_its_formula():
    model, seen = recording(net := small_cnn())
    x, y = labelled(net)
    loss = TRADES(THREAT, beta=3)(model, x, y)
    clean, attacked = net(x).softmax(1), net(seen[-1]).softmax(1)
    expected = F.nll_loss(clean.log(), y) + 3 * (clean * (clean / attacked).log()).sum(1).mean()
    torch.testing.assert_close(loss, expected)
    assert 0.099 < (seen[-1] - x).abs().max() <= 0.1 + 1e-6


def test_n_fgsm_steps_from_wide_noise_and_does_not_project():
    problem = Linear()
    model, seen = recording(problem.model)
    NFGSM(THREAT)(model, problem.x, problem.y)
    noisy, example = seen
    assert 0.19 < (noisy - problem.x).abs().max() <= 0.2 + 1e-6
    torch.testing.assert_close(example, (noisy + 0.1 * problem.slope.sign().view_as(noisy).float()).clamp(0, 1))


def test_free_training_spends_one_pass_on_a_replay_and_carries_its_change_on():
    problem, carry = Linear(clipped=-0.2), {}
    model, seen = recording(problem.model)
    for _ in range(2):
        for loss in FreeTraining(THREAT, replays=3).replay(model, problem.x, problem.y, carry):
            loss.backward()
    assert len(seen) == 6
    torch.testing.assert_close(seen[3], problem.x + 0.1 * problem.slope.sign().view_as(problem.x).float())


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_a_feedback_network_gets_the_examples_of_the_true_gradient(kind):
    examples = []
    for rule in None, "fa":
        problem = Linear()
        model, seen = recording(uf.feedback.convert(problem.model, rule) if rule else problem.model)
        objective, arguments = quick(kind), (model.train(), problem.x, problem.y)
        torch.manual_seed(0)
        for loss in (
            objective.replay(*arguments, {}) if isinstance(objective, FreeTraining) else [objective(*arguments)]
        ):
            loss.backward()
        examples.append(seen[-1])
    torch.testing.assert_close(*examples)


def test_the_radius_ramps_up():
    radii = []

    @dataclasses.dataclass(frozen=True)
    class Noting(NFGSM):
        def __call__(self, *arguments):
            radii.append(self.threat.eps)
            return super().__call__(*arguments)

    uf.train(small_cnn(), labelled(small_cnn(), 200), Noting(THREAT), steps=8, batch_size=8, ramp=0.5)
    assert radii == pytest.approx([0.025, 0.05, 0.075] + [0.1] * 5)


def test_the_average_of_the_weights_is_what_is_kept():
    weights, data = [], labelled(small_cnn(), 200)

    def objective(net, images, labels):
        weights.append(net[0].weight.detach().clone())
        return F.cross_entropy(net(images), labels)

    recipe = Recipe(batch_size=4, anneal=False)
    uf.train(plain := small_cnn(), data, objective, preset=recipe, steps=30)
    expected = weights[0]
    for step, weight in enumerate([*weights[1:], plain[0].weight], start=1):
        expected = torch.lerp(expected, weight, 20 / (19 + step))
    uf.train(averaged := small_cnn(), data, objective, preset=recipe, steps=30, average=True)
    torch.testing.assert_close(averaged[0].weight, expected)


def test_half_of_the_images_are_smoothed():
    x, seen = torch.rand(1, 3, 8, 8).expand(400, -1, -1, -1), []
    uf.train(
        small_cnn().cpu(), (x, [0, 1] * 200), lambda net, x, y: net(seen.append(x) or x).sum(), epochs=1, smoothed=True
    )
    plain, smooth = (
        (torch.cat(seen) - each).abs().amax((1, 2, 3)) < 1e-6 for each in (x[:1], uf.defenses.median(x[:1]))
    )
    assert (plain ^ smooth).all()
    assert 0.4 < smooth.float().mean() < 0.6


@pytest.mark.parametrize(("spoil", "message"), [(torch.zeros_like, "collapsed"), (lambda y: y // 3, "has fallen")])
def test_a_collapse_is_noticed_and_the_best_epoch_kept(digits, spoil, message):
    epochs, net = [], uf.models.build("cnn", width=4)

    @dataclasses.dataclass(frozen=True)
    class Failing(NFGSM):
        def __call__(self, net, images, labels):
            return super().__call__(net, images, labels if len(epochs) < 2 else spoil(labels))

    with pytest.warns(uf.training.CollapseWarning, match=f"Epoch 3: .*{message}"):
        history = uf.train(net, digits, Failing(uf.Linf(0.03)), epochs=4, learning_rate=0.01, on_epoch=epochs.append)
    assert history.best.number == 2
    assert uf.training.accuracy(net, digits.validation) == history.best.validation_accuracy > 0.7


def test_bad_settings_are_refused():
    for build in lambda: TRADES(uf.Linf()), lambda: NFGSM(0.3), lambda: PGDTraining(THREAT, steps=0):
        with pytest.raises(uf.InputError):
            build()
    with pytest.raises(uf.InputError, match="has none"):
        uf.train(small_cnn(), labelled(small_cnn()), ramp=0.5)


class TopHalf(uf.Threat):
    """L∞ on the upper half of the image, with only the methods that a threat must define."""

    def measure(self, change):
        return change.abs().flatten(1).amax(1)

    def project(self, x, origin):
        change = (x - origin).clamp(-self.eps, self.eps)
        change[:, :, x.shape[2] // 2 :] = 0
        return (origin + change).clamp(0, 1)

    def step(self, x, gradient, size):
        move = gradient.sign() * torch.as_tensor(size).to(x).view(-1, 1, 1, 1)
        move[:, :, x.shape[2] // 2 :] = 0
        return x + move


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_it_trains_under_a_users_own_threat(kind):
    model, seen = recording(small_cnn())
    x = torch.full((40, 3, 8, 8), 0.5)
    history = uf.train(model, (x, [0, 1] * 20), quick(kind, TopHalf(0.1)), steps=2, batch_size=18, ramp=0)
    changes = torch.cat([batch for batch in seen if len(batch) == 18]) - 0.5
    assert changes[:, :, :4].abs().max() >= 0.099
    assert not changes[:, :, 4:].any()
    assert history.best.robust_accuracy <= history.best.validation_accuracy


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_a_radius_for_each_image_is_refused(kind):
    with pytest.raises(uf.InputError, match="one radius for all images"):
        kind(uf.Linf([0.1, 0.2]))


NEW_THREATS = [uf.L0(3), uf.Patch(3), uf.Linf(0.2, mask=torch.ones(8, 8).tril()), [uf.Linf(0.05), uf.L0(2)]]


@pytest.mark.parametrize("kind", [PGDTraining, TRADES, FreeTraining])
@pytest.mark.parametrize("threat", NEW_THREATS, ids=str)
def test_pixels_masks_and_unions_train_on_examples_within_the_threat(kind, threat):
    x, y = labelled(small_cnn(), 20)
    net, seen = recording(small_cnn())
    objective = quick(kind, threat)
    for loss in objective.replay(net, x, y, {}) if kind is FreeTraining else [objective(net, x, y)]:
        loss.backward()
    assert all(within(each, x, threat).all() for each in seen)
    assert (seen[-1] != x).flatten(1).any(1).all()


@pytest.mark.parametrize("kind", OBJECTIVES.values())
@pytest.mark.parametrize("threat", NEW_THREATS, ids=str)
def test_every_objective_trains_with_pixels_masks_and_unions(kind, threat):
    net = small_cnn()
    history = uf.train(net, labelled(net, 40), quick(kind, threat), epochs=1, batch_size=9, device=DEVICE)
    assert 0 <= history.best.robust_accuracy <= history.best.validation_accuracy


def test_in_a_union_each_image_trains_on_its_worst_case():
    problem = Linear()
    net, seen = recording(problem.model)
    threats = [uf.Linf(0.012), uf.L0(1)]
    PGDTraining(threats, steps=20)(net, problem.x, problem.y)
    room = torch.where(problem.slope > 0, 1 - problem.x.flatten(1), problem.x.flatten(1))
    by_pixel = (problem.slope.abs() * room).view(problem.x.shape).sum(1).amax((1, 2))
    best = torch.maximum(by_pixel, (problem.slope.abs() * room.clamp_max(0.012)).sum(1))
    torch.testing.assert_close(((seen[-1] - problem.x).flatten(1) * problem.slope).sum(1), best, rtol=1e-4, atol=0)


def test_training_against_a_patch_makes_a_network_robust_to_it(digits, checkpoint):
    net, test, threat = uf.load(checkpoint), digits.test[:100], uf.Patch(5)
    uf.train(net, digits, PGDTraining(threat, steps=3), epochs=3, learning_rate=5e-3, device=DEVICE)
    plain, robust = (uf.audit(n, test.pixels, test.labels, threat, effort="quick") for n in (uf.load(checkpoint), net))
    assert robust.robust_accuracy > plain.robust_accuracy + 0.1


def test_training_refuses_a_mask_for_each_image():
    with pytest.raises(uf.InputError, match="one mask for all images"):
        PGDTraining(uf.L2(1, mask=torch.ones(5, 1, 8, 8)))
