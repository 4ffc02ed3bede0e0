import numpy as np
import pytest
import torch
from helpers import norm_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import unfooled as uf

kinds = st.sampled_from([uf.Linf, uf.L2, uf.L1])


@st.composite
def cases(draw):
    """A threat, clean images with some pixels at 0 and 1, and points that may lie far outside."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    shape = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.integers(1, 9)), draw(st.integers(1, 9))
    origin = (torch.rand(shape, generator=generator) * 1.4 - 0.2).clamp(0, 1)
    noise = torch.randn(shape, generator=generator) * draw(st.sampled_from([0, 1e-4, 0.1, 1, 50]))
    kind = draw(kinds)
    radius = draw(st.sampled_from([0, 1e-3, 0.03, 0.5, 1])) * (1 if kind is uf.Linf else draw(st.sampled_from([1, 20])))
    return kind(radius), origin, origin + (noise.sign() if draw(st.booleans()) else noise)


def assert_feasible(x, origin, threat):
    assert x.min() >= 0
    assert x.max() <= 1
    assert (norm_of(x - origin, type(threat)) <= threat.radius * (1 + 1e-5) + 3e-6).all()


@given(cases())
def test_projection_is_feasible_and_idempotent(case):
    threat, origin, x = case
    once = threat.project(x, origin)
    assert_feasible(once, origin, threat)
    torch.testing.assert_close(threat.project(once, origin), once, rtol=0, atol=2e-6)


@given(cases(), st.floats(0, 1))
def test_samples_and_ascent_stay_in_the_threat(case, done):
    threat, origin, x = case
    start = threat.sample(origin)
    assert_feasible(start, origin, threat)
    assert_feasible(threat.ascend(start, x - origin, threat.radius, origin, done), origin, threat)


@given(cases())
def test_radius_zero_gives_the_images_back_bit_for_bit(case):
    threat, origin, x = case
    assert torch.equal(type(threat)(0).project(x, origin), origin)


@pytest.mark.parametrize("seed", range(5))
def test_l1_projection_is_the_nearest_point(seed):
    rng = np.random.default_rng(seed)
    origin, change = rng.random(12), rng.normal(size=12)
    space = np.where(change > 0, 1 - origin, origin)
    limit = {"type": "ineq", "fun": lambda size: 1.5 - size.sum()}
    best = optimize.minimize(
        lambda size: ((size - abs(change)) ** 2).sum(),
        space * 0,
        bounds=[(0, s) for s in space],
        constraints=limit,
        tol=1e-12,
    )
    ours = uf.L1(1.5).project(torch.tensor(origin + change)[None], torch.tensor(origin)[None])
    np.testing.assert_allclose(ours[0].numpy(), origin + np.sign(change) * best.x, atol=1e-3)


@pytest.mark.parametrize("size", [0.2, 3, 40, 500])
def test_l1_step_solves_its_linear_programme(size):
    rng = np.random.default_rng(0)
    x, gradient = np.clip(rng.random(200) * 1.4 - 0.2, 0, 1), rng.normal(size=200)
    bounds = [(0, space) for space in np.where(gradient > 0, 1 - x, x)]
    best = optimize.linprog(-abs(gradient), [np.ones(200)], [size], bounds=bounds)
    moved = uf.L1().step(torch.tensor(x)[None], torch.tensor(gradient)[None], size)[0].numpy()
    assert gradient @ (moved - x) == pytest.approx(-best.fun)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_l2_step_has_its_size_whatever_the_scale_of_the_gradient(scale):
    x = torch.zeros(2, 1, 3, 3)
    torch.testing.assert_close(uf.L2.measure(uf.L2().step(x, torch.ones_like(x) * scale, 0.5)), torch.full((2,), 0.5))


@pytest.mark.parametrize(
    ("radius", "message"), [(8, "8/255"), (-1, "at least 0"), (float("nan"), "finite"), ("1", "number")]
)
def test_bad_radius_is_refused(radius, message):
    with pytest.raises(uf.InputError, match=message):
        uf.Linf(radius)


def test_radii_are_spelled_as_people_write_them():
    assert [str(uf.Linf(8 / 255)), str(uf.Linf(0.3)), str(uf.Linf(0.2)), str(uf.L2())] == [
        "L∞ 8/255",
        "L∞ 0.3",
        "L∞ 0.2",
        "L2",
    ]
