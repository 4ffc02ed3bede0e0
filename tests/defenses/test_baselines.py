import io

import numpy as np
import pytest
import torch
from helpers import DEVICE, labelled, small_cnn
from literal_vote import smoothed
from PIL import Image
from scipy import ndimage

import unfooled as uf
from unfooled.attacks import BIM, EOT, Function
from unfooled.defenses import JPEG, BitDepth, KernelVote, MedianFilter, RandomResize, median

KINDS = [MedianFilter, JPEG, BitDepth, RandomResize]


def test_the_median_is_that_of_each_window():
    x = torch.rand(2, 3, 7, 9)
    torch.testing.assert_close(median(x), smoothed(x))
    assert np.array_equal(median(x, 3), ndimage.median_filter(x.numpy(), (1, 1, 3, 3), mode="nearest"))
    assert torch.autograd.gradcheck(median, x[:1, :1].double().requires_grad_())


def test_jpeg_and_bit_depth_have_their_known_answers():
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=40)
    x, expected = (torch.tensor(np.array(each)).permute(2, 0, 1)[None] / 255 for each in (pixels, Image.open(buffer)))
    torch.testing.assert_close(JPEG(small_cnn(), 40).filter(x), expected)
    assert (BitDepth(small_cnn(), 2).filter(torch.tensor([0.1, 0.2, 0.6, 0.9])) * 3).tolist() == [0, 1, 2, 3]


def test_random_resizing_keeps_the_whole_image_in_sight():
    areas = RandomResize(small_cnn(), 0.5).filter(torch.ones(500, 1, 32, 32)).mean((1, 2, 3))
    assert (areas.min(), areas.max()) == pytest.approx((0.25, 1), abs=0.04)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_saved_and_loaded(kind, tmp_path):
    x = labelled(small_cnn())[0]
    uf.save(model := kind(MedianFilter(small_cnn(), 3)), tmp_path / "net")
    loaded = uf.load(tmp_path / "net", model=small_cnn(seed=1))
    assert torch.equal(uf.predict(loaded, x, seed=0), uf.predict(model, x, seed=0))


@pytest.mark.parametrize("kind", [*KINDS, KernelVote])
def test_the_audit_does_as_well_as_both_scenarios(kind, checkpoint, digits):
    net = uf.load(checkpoint).to(DEVICE)
    test, threat = digits.test[:40].to(DEVICE), uf.Linf(0.1)
    if kind is KernelVote:
        model = KernelVote(net, digits.train.pixels, digits.train.labels, quorum=3, c2=0.1, steps=2)
    else:
        model = kind(net)
    report = uf.audit(model, test.images, test.labels, threat, effort="quick" if kind is KernelVote else "standard")
    for view in model.attack_views().values():
        examples = BIM(20, 0.02)(model, test.images, test.labels, threat, via=EOT(Function(view, net), 1)).examples
        right = [uf.predict(model, examples, seed=seed).argmax(1) == test.labels for seed in range(8)]
        assert report.robust_accuracy <= torch.stack(right).float().mean() + 0.02 * (report.draws > 1) + 1e-6
    assert 0 < report.robust_accuracy < report.clean_accuracy
    assert report.trusted == (kind is not KernelVote)  # no view accounts for the moment when its vote overrules
    assert ("random" in [finding.code for finding in report.findings]) == (kind in (RandomResize, KernelVote))
