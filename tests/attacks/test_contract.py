"""What every attack promises, in every norm that it has."""

import dataclasses

import pytest
import torch
from helpers import Lambda, labelled, meets, norm_of, small_cnn, snapshot, within

import unfooled as uf
from unfooled.attacks import ATTACKS, Boundary, DeepFool, HopSkipJump, RayS, Square

RADII = {uf.Linf: 0.012, uf.L2: 0.13, uf.L1: 0.5, uf.L0: 1, uf.Patch: 1}
STEPS = {"square": 150, "boundary": 100, "carlini-wagner": 20, "apgd": 20, "fmn": 30, "fab": 50}
STEPS |= {"guided-square": 150, "guided-boundary": 100, "apgd-t": 10, "targeted-pgd": 10}
STEPS |= {"rays": 300, "hop-skip-jump": 300, "guided-hop-skip-jump": 300}
CASES = [
    (name, kind(RADII[kind])) for name, attack in ATTACKS.items() for kind in RADII if issubclass(kind, attack.norms)
]
CASES += [(name, threat.with_radius(None)) for name, threat in CASES if ATTACKS[name].smallest]
MASK = torch.ones(8, 8).tril().bool()
CASES += [
    (name, kind(2 * RADII[kind], mask=MASK))
    for name in ATTACKS
    for kind in [next(k for k in RADII if issubclass(k, ATTACKS[name].norms))]
]
CASES += [("pgd", kind(2 * RADII[kind], mask=MASK)) for kind in list(RADII)[1:]]
CASES += [(name, uf.L2(mask=MASK)) for name in ("fmn", "hop-skip-jump")]
CASES += [(name, [uf.Linf(0.012), uf.L2(0.13)]) for name in ("fgsm", "apgd-t", "square", "fab")]
CASES += [("pgd", [uf.Linf(0.012, mask=MASK), uf.L1(0.5), uf.L0(1), uf.Patch(1)])]
GOALS = {"wrong": {}, "targeted": {"targets": ...}, "top-2": {"top_k": 2}, "undetected": {"abstain": 3}}


def has_radius(threat):
    return isinstance(threat, list) or threat.radius is not None


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}-{case[1]!r}")
def case(request):
    name, threat = request.param
    return ATTACKS[name](**({"steps": STEPS[name]} if name in STEPS else {})), threat


@pytest.mark.parametrize("goal", GOALS)
def test_results_agree_with_an_independent_check(case, goal):
    (attack, threat), net = case, small_cnn()
    x, y = labelled(net, 16)
    y[:2] = (y[:2] + 1) % 4  # wrong from the start
    options = {"targets": (y + 2) % 4} if goal == "targeted" else GOALS[goal]
    result = attack(net, x, y, threat, **options)
    assert within(result.examples, x, threat).all()
    if not isinstance(threat, list):
        distance = norm_of(result.examples - x, type(threat))
        torch.testing.assert_close(result.distance.double(), distance, rtol=1e-5, atol=1e-7)
    scores = torch.cat([net(example[None]) for example in result.examples])  # at another batch size
    assert torch.equal(result.success, meets(scores, y, **options))
    assert torch.equal(result.predictions, scores.argmax(1))
    assert result.success[meets(net(x), y, **options)].all()
    assert has_radius(threat) or result.success.all()


def test_a_seed_repeats_and_nothing_is_changed(case):
    (attack, threat), net = case, small_cnn()
    x, y = labelled(net)
    net.train()[1].eval()
    net[0].weight.grad, net[5].bias.requires_grad = torch.ones_like(net[0].weight), False
    before, inputs, state = snapshot(net), (x.clone(), y.clone()), torch.get_rng_state()
    first, second = (attack(net, x, y, threat, seed=3) for _ in range(2))
    assert torch.equal(first.examples, second.examples)
    assert snapshot(net) == before
    assert torch.equal(x, inputs[0])
    assert torch.equal(y, inputs[1])
    assert torch.equal(state, torch.get_rng_state())


def test_batch_size_is_a_limit_and_passes_are_counted(case):
    (attack, threat), net, sizes = case, small_cnn(), []
    x, y = labelled(net, 7)
    result = attack(Lambda(lambda x, net: sizes.append(len(x)) or net(x), net), x, y, threat, batch_size=3)
    assert (max(sizes), sum(sizes)) == (3, result.passes.forward)


@pytest.mark.parametrize("classes", [2, 3, 1000])
def test_one_image_and_any_number_of_classes(case, classes):
    (attack, threat), net = case, small_cnn(classes)
    x, y = labelled(net, 1)
    result = attack(net, x, y, threat)
    assert torch.equal(result.success, net(result.examples).argmax(1) != y)
    assert attack(net, x, (y + 1) % classes, threat).success.all()


def test_failure_is_marked(case):
    attack, threat = case
    x, y = labelled(small_cnn(), 3)
    stubborn = Lambda(lambda x: torch.stack([5 + x.mean((1, 2, 3)), x[:, 0, 0, 0]], 1))
    result = attack(stubborn, x, y * 0, threat)
    assert not result.success.any()
    assert result.examples.isfinite().all()
    assert has_radius(threat) or torch.equal(result.examples, x)


def test_radius_zero_returns_the_images(case):
    (attack, threat), net = case, small_cnn()
    x, y = labelled(net)
    zero = [type(each)(0) for each in threat] if isinstance(threat, list) else type(threat)(0, mask=threat.mask)
    result = attack(net, x, y, zero)
    assert torch.equal(result.examples, x)
    assert not result.success.any()


def test_a_model_with_no_gradient_is_refused_or_not_asked_for_one(case):
    (attack, threat), net = case, small_cnn()
    blind, (x, y) = Lambda(lambda x, net: net(x.detach()), net), labelled(net)
    if isinstance(attack, Square | Boundary | RayS | HopSkipJump):
        assert attack(blind, x, y, threat).passes.backward == 0
    else:
        with pytest.raises(uf.InputError, match=r"Square .* Boundary .*BPDA"):
            attack(blind, x, y, threat)


def test_what_an_attack_lacks_is_named_with_what_would_work():
    net = small_cnn()
    with pytest.raises(uf.InputError, match=r"no L1 form; it takes L2 or Linf. For L1, use .*FMN"):
        DeepFool()(net, *labelled(net), uf.L1())
    with pytest.raises(uf.InputError, match=r"needs a radius.*DeepFool"):
        Square()(net, *labelled(net), uf.L2())


@pytest.mark.parametrize("attack", ATTACKS.values())
def test_bad_settings_are_refused(attack):
    for field in dataclasses.fields(attack):
        if field.type is not bool:
            with pytest.raises(uf.InputError, match=field.name):
                attack(**{field.name: -1})
