import pytest
import torch

import unfooled as uf


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("table1-mnist", 26 * 32 + 801 * 64 + 3137 * 1024 + 1025 * 10),
        ("table1-cifar", 76 * 64 + 1601 * 64 + 2305 * 384 + 385 * 192 + 193 * 10),
        ("resnet18", 11_173_962),
    ],
)
def test_sizes_are_the_published_ones(name, weights):
    assert sum(parameter.numel() for parameter in uf.models.build(name).parameters()) == weights


def test_the_seed_sets_the_weights():
    first, again, other = (next(uf.models.build("cnn", seed=seed).parameters()) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_an_unknown_setting_lists_the_known():
    with pytest.raises(uf.InputError, match=r"no setting 'width'. It has: shape, classes"):
        uf.models.build("table1-mnist", width=3)
