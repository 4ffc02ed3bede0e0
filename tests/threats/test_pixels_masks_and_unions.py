"""L0, patches, masks and unions: their geometry, and what they refuse."""

from itertools import product

import numpy as np
import pytest
import torch
from helpers import norm_of, within
from hypothesis import given
from hypothesis import strategies as st

import unfooled as uf
from unfooled.threats import Query, require_threat

RADII = {uf.Linf: 0.1, uf.L2: 0.5, uf.L1: 2, uf.L0: 3, uf.Patch: 3}
SHAPES = st.tuples(st.just(4), st.sampled_from([1, 3]), st.integers(3, 9), st.integers(3, 9))


@given(st.sampled_from(list(RADII)), SHAPES, st.sampled_from([None, 2, 3, 4]), st.integers(0, 1000))
def test_every_way_to_make_a_point_keeps_to_the_threat(kind, shape, mask_axes, seed):
    generator = torch.Generator().manual_seed(seed)
    origin, x, gradient, chance = (torch.rand(shape, generator=generator) for _ in range(4))
    threat = kind(RADII[kind], mask=mask_axes and (chance >= chance[0, 0].median())[(0,) * (4 - mask_axes)])
    fitted = threat.for_images(len(origin), origin)
    start, query = fitted.sample(origin, generator), Query(seed, 0.3, chance.flatten()[:4].tolist(), generator)
    points = [start, fitted.project(3 * x - 1, origin), fitted.first_query(origin, generator)]
    points += [fitted.ascend(start, gradient - 0.5, RADII[kind] / 2, origin, 0.5)]
    points += [fitted.step(origin, gradient - 0.5, RADII[kind]).clamp(0, 1)]
    points += [fitted.next_query(start, origin, None, query)[0]]
    for point in points:
        assert within(point, origin, threat).all()
        torch.testing.assert_close(fitted.project(point, origin), point)
        torch.testing.assert_close(fitted.measure(point - origin).double(), norm_of(point - origin, kind))


@given(SHAPES, st.integers(0, 3), st.integers(0, 1000))
def test_projections_are_the_nearest_points_by_brute_force(shape, size, seed):
    origin, x = torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed))
    squares = (x - origin).square().sum(1)
    corners = product(range(shape[2] - size + 1), range(shape[3] - size + 1))
    best = {
        uf.L0: squares.flatten(1).topk(size).values.sum(1),
        uf.Patch: torch.stack([squares[:, a : a + size, b : b + size].sum((1, 2)) for a, b in corners]).amax(0),
    }
    for kind, kept in best.items():
        found = (kind(size).project(x, origin) - origin).square().sum((1, 2, 3))
        torch.testing.assert_close(found, kept, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [uf.L0, uf.Patch])
def test_each_image_may_have_its_own_number_of_pixels(kind):
    origin, x = torch.rand(2, 3, 1, 6, 6)
    threat = kind([0, 2, 5]).for_images(3, origin)
    assert norm_of(threat.project(x, origin) - origin, kind).tolist() == [0, 2, 5]


def test_a_union_measures_in_radii_and_keeps_what_any_member_allows():
    union, origin = require_threat([uf.Linf(0.1), uf.L0(2)]), torch.full((3, 1, 4, 4), 0.5)
    x = origin.clone()
    x[0] += 0.05
    x[1, 0, 0, 0] = 1
    x[2] += 0.2
    torch.testing.assert_close(union.measure(x - origin), torch.tensor([0.5, 0.5, 2]))
    torch.testing.assert_close(union.project(x, origin), torch.cat([x[:2], origin[:1] + 0.1]))
    assert str(union) == "L∞ 0.1 or L0 2"


def test_a_mask_is_part_of_a_threats_identity_and_is_copied():
    mask = np.eye(4, dtype=np.uint8)
    threat, other = uf.L2(1, mask=mask), uf.L2(1, mask=1 - mask)
    assert threat == uf.L2(1, mask=torch.eye(4)) != uf.L2(1)
    assert threat != other
    assert repr(threat) != repr(other)
    mask[:] = 1
    assert threat.mask.sum() == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: uf.L0(2.5), "counts pixels"),
        (lambda: uf.Patch(8 / 255), "counts pixels"),
        (lambda: uf.Patch(9), "does not fit"),
        (lambda: uf.Linf(0.1, mask=torch.rand(8, 8)), "mask > 0"),
        (lambda: uf.Linf(0.1, mask=torch.zeros(8, 8)), "lets nothing change"),
        (lambda: uf.Linf(0.1, mask=torch.ones(8)), "shape"),
        (lambda: uf.Linf(0.1, mask="top"), "tensor or an array"),
        (lambda: uf.Linf(0.1, mask=torch.ones(8, 7)), r"shape \(8, 7\)"),
        (lambda: uf.Linf(0.1, mask=torch.ones(2, 1, 8, 8)), "each of the 3 images"),
        (lambda: uf.Linf(0.1, mask=torch.arange(192).view(3, 8, 8) < 70), "the 3 images or their 3 channels"),
        (lambda: require_threat([uf.Linf(), uf.L2(1)]), "each needs a radius"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(uf.InputError, match=message):
        make().for_images(3, torch.zeros(1, 3, 8, 8))
