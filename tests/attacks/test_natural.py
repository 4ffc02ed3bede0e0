import numpy as np
import pytest
import torch
from scipy import ndimage

import unfooled as uf
from unfooled.attacks import natural

X = torch.rand(2, 3, 21, 21, generator=torch.Generator().manual_seed(0))


def test_transformations_have_their_known_answers():
    torch.testing.assert_close(natural.rotation(X, 90), X.rot90(1, (2, 3)))
    torch.testing.assert_close(natural.translation(X, (2, -1))[..., :-1, 2:], X[..., 1:, :-2])
    torch.testing.assert_close(natural.contrast(X, 0.5).std((1, 2, 3)), X.std((1, 2, 3)) / 2)
    torch.testing.assert_close(natural.brightness(X, 0.9), (X + 0.9).clamp(max=1))
    assert natural.noise(X * 0 + 0.5, 0.1).std() == pytest.approx(0.1, rel=0.1)
    blurred = ndimage.gaussian_filter(X.numpy(), (0, 0, 1, 1))
    np.testing.assert_allclose(natural.blur(X, 1)[..., 5:-5, 5:-5], blurred[..., 5:-5, 5:-5], atol=1e-4)


@pytest.mark.parametrize("name", natural.TRANSFORMATIONS)
def test_a_sweep_starts_at_the_clean_accuracy_and_falls(name, checkpoint, digits):
    net, test = uf.load(checkpoint), digits.test[:200]
    first, *_, last = natural.sweep(net, test.images, test.labels, name).values()
    assert uf.training.accuracy(net, test) == first > last


def test_the_worst_case_is_taken_image_by_image(checkpoint, digits):
    net, x, y = uf.load(checkpoint), digits.test[:200].images, digits.test[:200].labels
    result = natural.worst_case(net, x, y, {"rotation": [0, -25, 25], "translation": [0, 3]})
    moved = [natural.translation(natural.rotation(x, angle), shift) for angle in (0, -25, 25) for shift in (0, 3)]
    assert torch.equal(result.success, torch.stack([net(each).argmax(1) != y for each in moved]).any(0))
    assert torch.equal(result.success, net(result.examples).argmax(1) != y)
