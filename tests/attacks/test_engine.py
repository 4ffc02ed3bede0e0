"""The engine seldom waits for the device, and a replayed step gives what an eager one gives."""

import pytest
import torch
from device_waits import count_waits
from helpers import Lambda, TracedGraph, labelled, small_cnn

import unfooled as uf
from unfooled.attacks import APGD, APGDT, BIM, FAB, FMN, PGD, CarliniWagner, TargetedPGD, engine
from unfooled.evaluation import scheduler
from unfooled.runtime.cuda_graphs import CudaGraph

THREATS = uf.Linf(0.06), uf.L2(1.2), uf.L1(6)
GRADIENT_ATTACKS = (
    BIM(20),
    PGD(20),
    PGD(give_up=True),
    APGD(),
    APGDT(30, 3),
    TargetedPGD(),
    FMN(),
    FAB(30),
    CarliniWagner(50),
)
CASES = [(attack, threat) for attack in GRADIENT_ATTACKS for threat in THREATS if isinstance(threat, attack.norms)]


@pytest.mark.parametrize(("attack", "threat"), CASES, ids=lambda each: getattr(each, "name", None) or each.norm)
def test_gradient_attacks_wait_at_most_three_times_in_ten_calls(checkpoint, digits, attack, threat):
    test = digits.test[:32]
    counts = count_waits(lambda model: attack(model, test.images, test.labels, threat), uf.load(checkpoint))
    assert 0 < counts.waits <= 0.3 * counts.calls


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_the_audit_waits_at_most_six_times_in_ten_calls(checkpoint, digits, threat):
    test = digits.test[:200]
    counts = count_waits(lambda model: uf.audit(model, test.images, test.labels, threat), uf.load(checkpoint))
    assert 0 < counts.waits <= 0.6 * counts.calls


@pytest.mark.parametrize("attack", [PGD(), APGD(30), FMN(30, give_up=True), CarliniWagner(30, rounds=4)])
def test_when_finished_images_are_dropped_does_not_change_the_examples(attack, monkeypatch):
    net = small_cnn().double()
    inputs, examples = (net, *labelled(net, 30), uf.L2(0.13)), []
    for calls in 1, 1000:
        monkeypatch.setattr(engine, "CALLS_PER_WAIT", calls)
        examples.append(attack(*inputs).examples)
    torch.testing.assert_close(*examples)


@pytest.mark.parametrize("threat", [uf.Linf(0.012), uf.L2(0.13)], ids=str)
@pytest.mark.parametrize("attack", [PGD(40, 0.01), APGD(40), FMN(30), FAB(20)], ids=lambda attack: attack.name)
def test_a_replayed_step_gives_the_eager_result_with_a_users_own_class(attack, threat, monkeypatch):
    net, replays, replay = small_cnn().double(), [], CudaGraph._replay
    inputs = Lambda(lambda x, net: net(x.flip(3)), net), *labelled(net, 30), threat
    monkeypatch.setattr(engine, "CALLS_PER_WAIT", 1000)
    monkeypatch.setattr(engine, "GRAPHS", {})
    eager = attack(*inputs)
    monkeypatch.setattr(engine, "GRAPHS", {"cpu": TracedGraph, "cuda": CudaGraph})
    monkeypatch.setattr(CudaGraph, "_replay", lambda *given: replays.append(given) or replay(*given))
    replayed = attack(*inputs)
    assert len(replays) >= 10
    torch.testing.assert_close(replayed.examples, eager.examples)
    assert replayed.passes == eager.passes


def test_free_rows_of_a_gpu_go_to_more_images_and_starts(monkeypatch):
    net, sizes = small_cnn(), []
    model, (x, y) = Lambda(lambda x, net: sizes.append(len(x)) or net(x), net), labelled(net, 100)
    found = []
    for rows in 0, 256:
        monkeypatch.setattr(scheduler, "FREE_ROWS", {x.device.type: rows})
        sizes.clear()
        found.append((uf.audit(model, x, y, uf.Linf(0.005)).robust_accuracy, sum(sizes) / len(sizes)))
    (plain, small), (filled, large) = found
    assert filled <= plain
    assert large > 2 * small
