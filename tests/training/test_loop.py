import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from helpers import DEVICE, labelled, small_cnn

import unfooled as uf


@pytest.fixture
def few(digits):
    return dataclasses.replace(digits, train=digits.train[:640])


@pytest.mark.parametrize("rule", [None, *uf.feedback.RULES])
def test_it_learns(digits, rule):
    net = uf.models.build("cnn", width=8)
    uf.train(uf.feedback.convert(net, rule) if rule else net, digits, epochs=6, learning_rate=3e-3, device=DEVICE)
    assert uf.training.accuracy(net, digits.test) > 0.8
    assert not net.training
    assert all(parameter.is_contiguous() for parameter in net.parameters())


def test_a_seed_repeats_and_the_callers_state_stays(few):
    state, weights = torch.get_rng_state(), []
    for seed in 1, 1, 2:
        uf.train(net := uf.models.build("cnn", width=4), few, epochs=1, seed=seed, device=DEVICE)
        weights.append(next(net.parameters()))
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
    assert torch.equal(state, torch.get_rng_state())


def test_the_best_epoch_is_kept_when_training_goes_wrong(few, tmp_path):
    epochs, net = [], uf.models.build("cnn", width=4)

    def objective(net, images, labels):
        return uf.training.CrossEntropy()(net, images, labels if len(epochs) < 2 else (labels + 1) % 10)

    history = uf.train(net, few, objective, epochs=6, learning_rate=0.01, on_epoch=epochs.append, out=tmp_path / "n")
    assert history.best.number == 2
    assert uf.training.accuracy(net, few.validation) == history.best.validation_accuracy > 0.4
    torch.testing.assert_close(uf.load(tmp_path / "n").state_dict(), net.state_dict())


def test_a_loss_that_is_not_finite_is_an_error(few):
    with pytest.raises(uf.InputError, match="Lower the learning rate"):
        uf.train(uf.models.build("cnn", width=4), few, lambda net, x, y: net(x).sum() * torch.nan, epochs=2)


def test_own_network_and_tensors():
    x, y = labelled(small_cnn(), 300)
    history = uf.train(small_cnn(seed=3), (x, y), epochs=10, learning_rate=0.02)
    assert history.epochs[-1].loss < 0.6 * history.epochs[0].loss
    with pytest.raises(uf.InputError, match="classes are 0 to 1"):
        uf.train(small_cnn(classes=2), (x, y))


def test_a_narrow_resnet_trains_on_several_threads(tmp_path):
    line = "-m unfooled train --data mnist-5k --model resnet18 --width 4 --epochs 2 --device cpu --out net"
    subprocess.run([sys.executable, *line.split()], cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)
    assert uf.training.accuracy(uf.load(tmp_path / "net"), uf.data.load("mnist-5k").test) > 0.5
