import torch

import unfooled as uf


class ChannelShift(uf.Threat):
    """Each colour channel may be made lighter or darker as a whole, by up to the radius."""

    def measure(self, change):
        return change.abs().flatten(1).amax(1)

    def project(self, x, origin):
        radius = torch.as_tensor(self.radii).to(x).view(-1, 1, 1, 1)  # one radius, or one for each image
        lighter, darker = (x - origin).amax((2, 3), keepdim=True), (x - origin).amin((2, 3), keepdim=True)
        shift = torch.where(lighter > -darker, lighter, darker)  # that of a pixel which [0, 1] has not clipped
        return (origin + shift.clamp(-radius, radius)).clamp(0, 1)

    def step(self, x, gradient, size):
        size = torch.as_tensor(size).to(x).view(-1, 1, 1, 1)
        return x + size * gradient.sum((2, 3), keepdim=True).sign()
