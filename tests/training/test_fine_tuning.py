"""The defaults follow what the weights are."""

import dataclasses

import pytest
import torch
from torch import nn

import unfooled as uf
from unfooled.training.pretrained import trained_weight_size

THREAT = uf.Linf(0.05)


def dense(width=64):
    torch.manual_seed(0)
    layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def trained(digits, width=64):
    uf.train(net := dense(width), digits, epochs=2)
    return net


@pytest.fixture
def few(digits):
    return dataclasses.replace(digits, train=digits.train[:128], validation=digits.validation[:10])


@pytest.mark.parametrize("name", uf.models.ARCHITECTURES)
def test_a_new_architecture_is_not_taken_for_a_trained_one(name):
    assert trained_weight_size(uf.models.build(name)) is None


@pytest.mark.parametrize("init", [nn.init.orthogonal_, nn.init.kaiming_normal_, nn.init.uniform_, nn.init.zeros_])
def test_nor_is_a_network_with_another_initialisation(init):
    net = dense()
    for layer in net[1::2]:
        init(layer.weight)
    assert trained_weight_size(net) is None


def test_trained_weights_are_recognised_behind_a_new_head_but_not_when_frozen(digits):
    net = trained(digits)
    net[-1] = nn.Linear(32, 3)
    sizes = [float(layer.weight.detach().square().mean().sqrt()) for layer in net[1:4:2]]
    assert min(sizes) * 0.999 <= trained_weight_size(net) <= max(sizes) * 1.001
    net[:-1].requires_grad_(False)
    assert trained_weight_size(net) is None


def test_the_rate_follows_the_size_of_the_weights_and_not_the_name_of_the_data(digits):
    net, new = trained(digits), uf.training.default_recipe(dense(), digits)
    recipe = uf.training.default_recipe(net, digits)
    assert (recipe.learning_rate < new.learning_rate, recipe.epochs < new.epochs) == (True, True)
    assert uf.training.default_recipe(net, dataclasses.replace(digits, name="cifar10")) == recipe
    with torch.no_grad():
        for weight in net.parameters():
            weight /= 4
    assert uf.training.default_recipe(net, digits).learning_rate == pytest.approx(recipe.learning_rate / 4, rel=0.1)


@pytest.mark.filterwarnings("ignore::unfooled.training.CollapseWarning")
@pytest.mark.parametrize(("layer", "share"), [(nn.BatchNorm1d, 0.073), (nn.LayerNorm, 0.012)])
def test_against_an_attack_batch_norm_allows_a_higher_rate(digits, few, layer, share):
    net = trained(digits).insert(2, layer(64))
    history = uf.train(net, few, THREAT, steps=1)
    assert history.recipe.learning_rate == pytest.approx(share * history.weight_size, rel=0.05)


@pytest.mark.filterwarnings("ignore::unfooled.training.CollapseWarning")
def test_a_threat_gets_fewer_attack_steps_on_a_large_trained_network(digits, few):
    nets = dense(1300), trained(digits), trained(digits, 1300)
    objectives = [uf.train(net, few, THREAT, steps=1).recipe.objective for net in nets]
    assert objectives == [uf.training.PGDTraining(THREAT, steps) for steps in (10, 10, 2)]


def test_a_new_network_that_has_learned_since_resumes_with_its_first_settings(digits, tmp_path):
    def interrupt(epoch):
        if epoch.number == 2:
            raise KeyboardInterrupt

    net, expected = dense(), uf.training.default_recipe(dense(), digits)
    with pytest.raises(KeyboardInterrupt):
        uf.train(net, digits, out=tmp_path / "net", on_epoch=interrupt)
    assert trained_weight_size(net) is not None
    history = uf.train(net, digits, out=tmp_path / "net")
    assert (history.recipe, len(history.epochs), history.weight_size) == (expected, expected.epochs, None)
