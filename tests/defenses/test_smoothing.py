import pytest
import torch
from helpers import DEVICE, Lambda, Linear, small_cnn
from scipy import stats

import unfooled as uf
from unfooled.defenses import RandomizedSmoothing


def test_votes_follow_the_normal_distribution_on_a_linear_model():
    case = Linear(20, shape=(1, 4, 4))
    votes = RandomizedSmoothing(case.model, 0.3).count_votes(case.x, 20_000)
    expected = stats.norm.cdf((case.gap / case.slope.norm(dim=1)).cpu() / 0.3)
    assert (votes.sum(1) == 20_000).all()
    assert (votes.gather(1, case.y[:, None])[:, 0] / 20_000).tolist() == pytest.approx(expected, abs=0.015)


def test_the_answer_is_the_commonest_class_and_not_the_likeliest_on_average():
    def scores(x):  # class 0 wins six draws of ten narrowly, and class 1 the others by far
        lead = torch.where(x.flatten(1)[:, 0] > 0.5 + 0.25 * stats.norm.ppf(0.6), 10, -0.01)
        return torch.stack([0 * lead, lead], 1)

    x = torch.full((50, 1, 4, 4), 0.5, device=DEVICE)
    assert not uf.predict(RandomizedSmoothing(Lambda(scores), 0.25), x, seed=0).argmax(1).any()


def test_only_images_near_the_boundary_get_many_draws():
    seen = []
    net = Lambda(lambda x: seen.append(len(x)) or x.flatten(1)[:, :2])
    clear, tied = torch.eye(16)[0].view(1, 1, 4, 4), torch.zeros(1, 1, 4, 4)
    torch.manual_seed(0)
    RandomizedSmoothing(net, 0.1, draws=1000)(torch.cat([clear, tied]))
    assert sum(seen) == 16 + 1000


def test_it_is_saved_with_its_settings(tmp_path):
    smooth, x = RandomizedSmoothing(small_cnn(), 0.5, 32), torch.rand(4, 3, 8, 8)
    uf.save(smooth, tmp_path / "net")
    loaded = uf.load(tmp_path / "net", model=small_cnn(seed=1))
    assert loaded.settings == {"sigma": 0.5, "draws": 32}
    assert torch.equal(uf.predict(loaded, x, seed=0), uf.predict(smooth, x, seed=0))


@pytest.mark.parametrize("settings", [{"sigma": 0}, {"sigma": float("nan")}, {"sigma": 64}, {"draws": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(uf.InputError, match=next(iter(settings))):
        RandomizedSmoothing(small_cnn(), **settings)
