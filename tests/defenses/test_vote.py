import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, Lambda, labelled, norm_of, small_cnn, snapshot
from hypothesis import given
from hypothesis import strategies as st
from literal_vote import answer, literal_vote, smoothed
from torch import nn

import unfooled as uf
from unfooled.defenses import KernelVote, counting, kernels, matching, median, samples, vote
from unfooled.runtime.view import View


def build(net=None, **settings):
    """Its samples are labelled as the network sees their smoothed versions."""
    net = net or small_cnn()
    x = labelled(small_cnn(), 400)[0].to(next(net.parameters()).dtype)
    settings = {"layers": ["0", "2", "3"], "quorum": 2, "c1": 8, "c2": 0.1, "steps": 4, "samples": 3} | settings
    return KernelVote(net, x, uf.predict(net, median(x)).argmax(1), **settings)


@pytest.fixture(scope="module")
def images():
    return labelled(small_cnn(), 40, seed=5)[0]


@pytest.mark.parametrize(
    "settings",
    [{}, {"e": 1, "d": 2}, {"quorum": 1, "rho_is": "momentum"}, {"quorum": 4, "layers": ["1"]}, {"d": 3, "quorum": 3}],
    ids=str,
)
def test_it_answers_as_the_literal_version_does(images, settings):
    net = small_cnn().double()
    net[2].inplace = True
    model, x = build(net, **settings), images.double()
    draws = model.draw(x)
    answers, copies = literal_vote(model, x, draws)
    torch.testing.assert_close(model.copies(x, draws), copies, atol=1e-6, rtol=0)
    assert torch.equal(model(x, draws).argmax(1).cpu(), answers)
    assert 0 < (answers != net(x).argmax(1).cpu()).sum() < len(x)


def test_matrices_that_are_too_large_to_keep_give_the_same_copies(images, monkeypatch):
    model = build()
    draws = model.draw(images)
    monkeypatch.setattr(vote, "CACHE_BYTES", 0)
    assert (model.with_settings().copies(images, draws) - model.copies(images, draws)).abs().mean() < 1e-4


@pytest.mark.parametrize(
    ("ballots", "quorum", "expected"),
    [
        ([0, 0, 0, 0], 1, 0),
        ([1, 1, 0, 0], 2, 1),
        ([1, 1, 0, 0], 3, 0),
        ([1, 0, 0, 0], 1, 1),  # those that agree with the network don't count
        ([1, 2, 3, 0], 2, 0),  # the others must agree with each other
        ([1, 1, 3, 3], 2, 3),  # a tie goes to the higher logit
        ([1, 1, 1, 3], 1, 1),
    ],
)
def test_the_rule(ballots, quorum, expected):
    assert counting.decide(torch.tensor([[9.0, 1, 2, 3]]), torch.tensor([ballots]), quorum).item() == expected


@given(st.data())
def test_it_stops_exactly_when_no_other_copies_could_change_the_answer(data):
    classes = data.draw(st.integers(2, 5))
    logits = [float(each) for each in data.draw(st.permutations(range(classes)))]
    quorum, heard = (
        data.draw(st.integers(1, classes)),
        data.draw(st.lists(st.integers(0, classes - 1), max_size=classes)),
    )
    rests = itertools.product(range(classes), repeat=classes - len(heard))
    outcomes = {answer(logits, [*heard, *rest], quorum) for rest in rests}
    arguments = torch.tensor([logits]), torch.tensor([heard + [-1] * (classes - len(heard))]), quorum
    assert (counting.still_needed(*arguments).item() == 0) == (len(outcomes) == 1)
    assert len(outcomes) > 1 or outcomes == {counting.decide(*arguments).item()}


def test_a_quorum_of_nine_needs_two_copies_that_agree():
    logits, ballots = torch.arange(10.0)[None], torch.full((1, 10), -1)
    assert counting.still_needed(logits, ballots, 9).item() == 2
    ballots[0, :2] = 9
    assert counting.still_needed(logits, ballots, 9).item() == 0


@pytest.fixture(scope="module")
def model():
    return build()


@given(
    c1=st.floats(0, 20),
    c2=st.floats(0, 1),
    rate=st.floats(1e-3, 2),
    d=st.integers(1, 4),
    steps=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_each_copy_stays_within_its_bounds(model, c1, c2, rate, d, steps, seed):
    torch.manual_seed(seed)
    x = (2 * torch.rand(2, 3, 8, 8, device=DEVICE) - 0.5).clamp(0, 1)
    copies = model.with_settings(c1=c1, c2=c2, learning_rate=rate, d=d, steps=steps).copies(x)
    change = (copies - median(x)[:, None]).flatten(0, 1)
    assert norm_of(change, uf.L1).max() <= c1 + 1e-4
    assert norm_of(change, uf.Linf).max() <= c2 + 1e-6
    assert 0 <= copies.min() <= copies.max() <= 1


def test_the_projection_onto_both_balls_is_the_nearest_point(model):
    origin, x = torch.rand(5, 3, 8, 8, dtype=torch.float64), torch.randn(5, 3, 8, 8, dtype=torch.float64)
    nearest, others = (model.transformation.confine(each, origin) for each in (x, torch.randn_like(x)))
    assert ((x - nearest) * (others - nearest)).flatten(1).sum(1).max() <= 1e-3  # as for any convex set


def test_the_steps_lower_the_loss(model, images):
    targets = images.roll(1, 0)
    moved, before = model.with_settings(steps=20, learning_rate=0.005).toward(images, targets)
    assert (sum(model._matcher.losses(moved, median(targets)).values()) < sum(before.values())).float().mean() > 0.9


def test_it_returns_the_bare_logits_and_their_gradient(model, images):
    x = images.clone().requires_grad_()
    scores, bare = model(x), model.net(x)
    overruled = scores.argmax(1) != bare.argmax(1)
    assert overruled.any()
    assert torch.equal((scores != bare).sum(1), overruled.long())
    weights = torch.randn_like(bare)
    assert torch.equal(*(torch.autograd.grad(each, x, weights)[0] for each in (scores, bare)))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_is_built_and_called_with_gradients_off(images, context):
    expected, net = uf.predict(build(), images, seed=1), small_cnn()
    with context():
        inside = build(copy.deepcopy(net))
        assert torch.equal(uf.predict(inside, images.clone(), seed=1), expected)
    assert torch.equal(uf.predict(inside, images, seed=1), expected)


def test_it_leaves_the_network_alone_and_follows_its_weights(images):
    net = small_cnn()
    before, model = snapshot(net), build(net)
    model(images)
    assert snapshot(net) == before
    net[0].weight.data.neg_()
    draws = model.draw(images)
    assert torch.equal(model.copies(images, draws), model.with_settings().copies(images, draws))


def test_it_is_saved_and_loaded_whole(checkpoint, digits, tmp_path):
    net = uf.load(checkpoint)
    model = KernelVote(net, digits.train.pixels, digits.train.labels, quorum=2, c2=0.2, d=2, steps=2)
    uf.save(model, tmp_path / "vote")
    loaded, x = uf.load(tmp_path / "vote"), digits.test.images[:8]
    assert (loaded.settings, loaded.class_names, loaded.shape) == (model.settings, digits.classes, (1, 28, 28))
    assert torch.equal(uf.predict(loaded, x, seed=3), uf.predict(model, x, seed=3))
    assert torch.equal(loaded.samples, model.samples)


def test_a_vote_around_a_users_network_is_loaded_around_it_again(images, tmp_path):
    def nested(seed=0):
        return nn.Sequential(nn.Identity(), small_cnn(seed=seed)).eval()

    uf.save(model := build(nested(), layers=["1.0"]), tmp_path / "vote")
    loaded = uf.load(tmp_path / "vote", model=nested(seed=1))
    assert torch.equal(uf.predict(loaded, images, seed=3), uf.predict(model, images, seed=3))


def test_the_samples_are_smoothed_and_classified_correctly(checkpoint, digits):
    net = uf.load(checkpoint)
    model = KernelVote(net, digits.train.pixels, digits.train.labels, samples=5)
    assert model.sample_labels.tolist() == [label for label in range(10) for _ in range(5)]
    assert torch.equal(net(model.samples).argmax(1), model.sample_labels)
    assert torch.cdist(model.samples.flatten(1), smoothed(digits.train.images).flatten(1)).amin(1).max() < 0.02
    drawn = model.draw(digits.test.images[:200]).samples
    assert torch.equal(model.sample_labels[drawn], torch.arange(10).expand(200, 10))
    assert len(drawn.unique()) == 50


def test_scenario_b_is_its_formula(model, images):
    x = images[:6].clone().requires_grad_()
    torch.manual_seed(0)
    scores = model.attack_views()["scenario B"](x)
    torch.manual_seed(0)
    copies = model.copies(x) + (median(x) - median(x).detach())[:, None]
    expected = F.normalize(model.net(copies.flatten(0, 1)), dim=1).view(6, 4, 4).sum(1)
    torch.testing.assert_close(scores, expected, atol=2e-3, rtol=0)
    gradients = (torch.autograd.grad(each[:, 0].sum(), x)[0] for each in (scores, expected))
    assert F.cosine_similarity(*(gradient.flatten(1) for gradient in gradients)).min() > 0.999


def test_explain_shows_the_vote_that_predict_takes(model, images):
    for image in images[:6]:
        explanation = model.explain(image, seed=2)
        assert explanation.answer == uf.predict(model, image[None], seed=2).argmax()
        assert torch.equal(explanation.ballots, model.net(explanation.copies).argmax(1))
    assert uf.reporting.vote_picture(explanation).startswith(b"\x89PNG")


def test_the_stages_of_our_networks():
    x = torch.rand(1, 1, 28, 28)
    stages = uf.defenses.stages(uf.models.build("resnet18", shape=(1, 28, 28), width=4), x)
    assert stages == ["conv1", "bn1", "relu", "layer1", "layer2", "layer3", "layer4"]
    assert uf.defenses.stages(uf.models.build("cnn"), x) == [f"features.{n}" for n in range(6)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": ["conv"]}, "Unknown layer 'conv'. Choose from: 0, 1, 2"),
        ({"layers": []}, "at least one layer"),
        ({"quorum": 5}, "at most 4"),
        ({"c2": 8}, "c2 must"),
        ({"d": 0}, "d must"),
        ({"rho_is": "both"}, "decay, momentum"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(uf.InputError, match=message):
        build(**settings)


def test_a_class_with_no_sample_is_named(images):
    net = small_cnn()
    x = labelled(net, 400)[0]
    y = uf.predict(net, median(x)).argmax(1)
    with pytest.raises(uf.InputError, match="class 2, but there are none"):
        KernelVote(net, x[y != 2], y[y != 2])
    with pytest.raises(uf.InputError, match="class 0, but the network gets none"):
        KernelVote(net, x, (y + 1) % 4)
    with pytest.raises(uf.InputError, match="never runs"):
        build(Lambda(lambda x, net, _: net(x), net, nn.ReLU()), layers=["parts.1"])


def test_an_optimised_copy_is_not_used_if_it_changes_the_matrices_of_any_image(images, monkeypatch):
    def spoiled(view, sample):
        def model(x):
            return view.run(torch.cat([x[:1], x[1:] / 2]))

        return View.of(Lambda(model), sample, None)

    model = build()
    draws = model.draw(images)
    monkeypatch.setattr(matching, "optimized", spoiled)
    assert (model.with_settings().copies(images, draws) - model.copies(images, draws)).abs().mean() < 1e-3


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize(("channels", "places"), [(3, 8), (5, 5), (40, 4), (7, 1)])
def test_kernel_distances_and_their_gradient_are_those_of_the_whole_matrices(channels, places, d, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK_VALUES", 250)
    maps, other = torch.randn(2, 2, channels, places, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    leaf, scale = maps.clone().requires_grad_(), torch.tensor([0.5, 2]).view(2, 1, 1)
    expected = ((leaf @ leaf.mT + 0.3) ** d - (other @ other.mT + 0.3) ** d).square().sum((1, 2))
    target = kernels.summary_of(other)
    assert target[0].numel() == channels * min(channels, places)
    torch.testing.assert_close(kernels.largest_entry(target), (other @ other.mT).abs().amax((1, 2)))
    torch.testing.assert_close(kernels.distance(kernels.summary_of(maps), target, 0.3, d), expected.detach())
    gradient = kernels.distance_gradient(maps, target, scale, 0.3, d) * 4 * d / scale ** (2 * d - 1)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), leaf)[0])


@pytest.mark.parametrize("candidates", [4, 100])
def test_with_every_class_as_a_candidate_it_is_the_papers_vote(images, candidates):
    scores = [uf.predict(model, images, seed=3) for model in (build(), build(candidates=candidates))]
    assert torch.equal(*scores)


def test_copies_go_to_the_likeliest_classes_that_have_samples(images, tmp_path):
    net, x = small_cnn().double(), labelled(small_cnn(), 400)[0].double()
    y = uf.predict(net, median(x)).argmax(1)
    with pytest.raises(uf.InputError, match=r"class 1, but there are none.*candidates"):
        KernelVote(net, x[y != 1], y[y != 1])
    model = KernelVote(net, x[y != 1], y[y != 1], ["0", "3"], candidates=2, c1=8, c2=0.1, steps=3)
    draws = model.draw(x := images.double())
    likeliest = net(x).index_fill(1, torch.tensor([1], device=DEVICE), -torch.inf).topk(2).indices.sort().values
    assert torch.equal(model.sample_labels[draws.samples], likeliest)
    answers, copies = literal_vote(model, x, draws)
    torch.testing.assert_close(model.copies(x, draws), copies, atol=1e-6, rtol=0)
    assert torch.equal(model(x, draws).argmax(1).cpu(), answers)
    assert torch.equal(model.explain(x[0]).sample_classes, likeliest[0])
    assert (model.quorum, model.with_settings(candidates=3).quorum) == (2, 3)
    uf.save(model, tmp_path / "vote")
    loaded = uf.load(tmp_path / "vote", model=small_cnn().double())
    assert torch.equal(uf.predict(loaded, x, seed=0), uf.predict(model, x, seed=0))


def test_the_samples_of_many_classes_keep_to_their_memory(monkeypatch):
    assert len(build(samples=None).samples) == 4 * 16
    monkeypatch.setattr(samples, "SAMPLE_BYTES", 9 * build().samples[0].nbytes)
    assert build(samples=None).sample_labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    "settings", [{"c2": 0.5, "c1": 200}, {"e": 1, "d": 2}, {"rho_is": "momentum", "c1": 4}], ids=str
)
def test_the_full_gradient_is_that_of_finite_differences(images, settings):
    net = small_cnn().double()
    net[2].inplace = True
    model, x = build(net, **settings), images[:3].double() * 0.9 + 0.05
    direction, step = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x), 1e-9

    def total(x, **options):
        torch.manual_seed(0)
        return model.committee(x, copies=2, **options)[:, 0].sum()

    expected = float((total(x + step * direction) - total(x - step * direction)).detach()) / (2 * step)
    full, identity = (
        float((torch.autograd.grad(total(x.requires_grad_(), full_gradient=each), x)[0] * direction).sum())
        for each in (True, False)
    )
    assert full == pytest.approx(expected, rel=1e-3)
    assert identity != pytest.approx(expected, rel=1e-2)
