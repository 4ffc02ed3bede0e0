"""Other libraries attack our models as they are."""

import warnings

import pytest
import torch

import unfooled as uf
from unfooled import defenses


@pytest.fixture(params=["cnn", "fa", "attention", *defenses.DEFENSES])
def model(request, checkpoint, digits):
    net = uf.load(checkpoint)
    if request.param == "attention":
        uf.train(net := uf.models.build("attention", glimpses=3, rollouts=2), digits, epochs=3, augment=False)
    elif request.param == "kernel-vote":
        net = defenses.KernelVote(net, digits.train.pixels, digits.train.labels, steps=1)
    elif request.param != "cnn":
        net = uf.feedback.convert(net) if request.param == "fa" else defenses.DEFENSES[request.param](net)
    return net


def test_foolbox_and_pyautoattack_break_it(model, digits):
    x, y = digits.test.images[:10], digits.test.labels[:10]
    with warnings.catch_warnings(action="ignore"):
        foolbox, auto = pytest.importorskip("foolbox"), pytest.importorskip("pyautoattack")
        wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
        first = foolbox.attacks.LinfPGD(steps=20, rel_stepsize=0.15)(wrapped, x, y, epsilons=0.4)[1]
        attack = auto.AutoAttack(
            model, norm="Linf", eps=0.4, version="custom", attacks=["apgd-ce"], seed=0, device=torch.device("cpu")
        )
        attack.apgd.n_iter, attack.apgd.n_restarts = 20, 1
        second = attack.run_standard_evaluation(x, y)[0]
    clean, *attacked = (
        (uf.predict(model, each.clamp(0, 1), seed=0).argmax(1) == y).sum() for each in (x, first, second)
    )
    assert max(attacked) <= clean / 2
