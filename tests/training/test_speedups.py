import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, Lambda, labelled, small_cnn
from torch import nn

import unfooled as uf
from unfooled.training import trainer
from unfooled.training.speedups import choose_speedups


@pytest.fixture(autouse=True)
def hardware_with_bfloat16(monkeypatch):
    monkeypatch.setattr(trainer, "has_bfloat16", lambda _: True)


def own_network(between=lambda maps: maps.flatten(1)):
    torch.manual_seed(0)
    parts = nn.Conv2d(3, 6, 3, padding=1), nn.Linear(6 * 64, 4)
    return Lambda(lambda x, conv, head: head(between(conv(x))), *parts).to(DEVICE)


def speedups_in_training(net, penalty=lambda net: 0, **settings):
    """Whether the channels were last, and whether bfloat16 was on, in the last step."""
    seen = []

    def objective(net, images, labels):
        loss = F.cross_entropy(net(images), labels) + penalty(net)
        seen.append((not net.parts[0].weight.is_contiguous(), torch.is_autocast_enabled(DEVICE)))
        return loss

    uf.train(net, labelled(small_cnn(), 40), objective, steps=3, batch_size=8, **settings)
    assert len(seen) == 3
    assert all(parameter.is_contiguous() for parameter in net.parameters())
    return seen[-1]


def in_memory_order(maps):
    return maps.as_strided((len(maps), 6 * 64), (6 * 64, 1))


def offset_after_the_first_image(maps):
    offsets = 1000 * torch.arange(len(maps), device=maps.device).clamp_max(1).to(maps.dtype)[:, None]
    return maps.flatten(1) + offsets - offsets


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda maps: maps.flatten(1), (True, True)),
        (lambda maps: maps.view(len(maps), -1), (False, True)),
        (in_memory_order, (False, True)),
        (offset_after_the_first_image, (True, False)),
        (lambda maps: maps.flatten(1) * float(abs(maps.detach().cpu().numpy()).max() > 0), (True, False)),
    ],
)
def test_a_users_network_gets_the_speedups_that_leave_its_results_alone(between, expected):
    assert speedups_in_training(own_network(between)) == expected


@pytest.mark.parametrize("choice", [False, True])
def test_an_explicit_precision_is_obeyed(choice):
    assert speedups_in_training(own_network(offset_after_the_first_image), mixed_precision=choice) == (True, choice)


def test_an_objective_that_fails_with_the_speedups_runs_without_them():
    assert speedups_in_training(own_network(), lambda net: net.parts[0].weight.view(-1).norm()) == (False, False)


def test_the_check_leaves_the_network_and_the_generator_as_they_were():
    net = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 3, padding=1)), small_cnn()).to(DEVICE)
    x, y = labelled(net)
    before, state = {name: tensor.clone() for name, tensor in net.state_dict().items()}, torch.get_rng_state()
    assert choose_speedups(net, x, y, try_bfloat16=False) == (True, False)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in net.parameters())


def test_the_check_does_not_hide_a_lack_of_memory():
    def between(maps):
        if maps.dtype == torch.bfloat16:
            raise torch.OutOfMemoryError
        return maps.flatten(1)

    with pytest.raises(torch.OutOfMemoryError):
        speedups_in_training(own_network(between))


@pytest.mark.parametrize("first", [(False, False), (True, True)])
def test_a_resumed_run_keeps_the_speedups_that_it_began_with(first, tmp_path, monkeypatch):
    def trained(out, chosen, on_epoch=None):
        monkeypatch.setattr(trainer, "choose_speedups", lambda *_, **__: chosen)
        net = own_network()
        uf.train(net, labelled(small_cnn(), 40), epochs=3, batch_size=8, out=tmp_path / out, on_epoch=on_epoch)
        return net.state_dict()

    with pytest.raises(ZeroDivisionError):
        trained("resumed", first, lambda _: 1 / 0)
    resumed = trained("resumed", (not first[0], not first[1]))
    torch.testing.assert_close(resumed, trained("whole", first), rtol=0, atol=0)


def test_a_narrow_strided_convolution_trains_on_several_threads():
    program = """if True:
        import torch, unfooled as uf
        from torch import nn
        net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 32, 1, 2), nn.Flatten(), nn.Linear(6272, 10))
        history = uf.train(net, uf.data.load("mnist-5k"), epochs=1, progress=False)
        assert history.best.validation_accuracy > 0.5
    """
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | {"OMP_NUM_THREADS": "2"}).returncode == 0
