"""A radius for each image."""

import pytest
import torch
from helpers import Linear, norm_of

import unfooled as uf
from unfooled.attacks import APGD, BIM, FGSM, FMN, PGD, Square


@pytest.mark.parametrize("attack", [FGSM(), BIM(), PGD(), APGD(), FMN(), Square(300)], ids=lambda each: each.name)
@pytest.mark.parametrize("kind", [uf.Linf, uf.L2])
def test_each_image_is_broken_only_if_its_own_radius_allows_it(attack, kind):
    case = Linear(clipped=0)
    enough = torch.arange(40, device=case.x.device) % 2 == 0
    radii = (case.distance(kind) * torch.where(enough, 8, 0.9)).clamp_max(kind.largest_radius)
    result = attack(case.model, case.x, case.y, kind(radii), batch_size=7)
    assert (norm_of(result.examples - case.x, kind) <= radii * (1 + 1e-4) + 1e-6).all()
    assert torch.equal(result.success, enough)


def test_exported_files_keep_to_each_radius(tmp_path):
    case, radii = Linear(count=4), [0, 1.6 / 255, 4 / 255, 0.3]
    x = (case.x * 255).round() / 255
    examples = FGSM()(case.model, x, case.y, uf.Linf(radii)).examples
    export = uf.attacks.export_png(case.model, x, case.y, examples, uf.Linf(radii), tmp_path)
    assert (export.distance * 255).round().tolist() == [0, 1, 4, 76]


def test_radii_that_cannot_be_used_are_refused():
    case = Linear(count=3)
    with pytest.raises(uf.InputError, match="3 images but 2 radii"):
        PGD()(case.model, case.x, case.y, uf.L1([1, 2]))
    with pytest.raises(uf.InputError, match="Only the attacks"):
        uf.audit(case.model, case.x, case.y, uf.L1([1, 2, 3]))
    with pytest.raises(uf.InputError, match="at least 0"):
        uf.L2([1, -1])
