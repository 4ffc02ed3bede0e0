"""Small models with known answers."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import unfooled as uf
from unfooled.runtime.cuda_graphs import CudaGraph

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Lambda(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)
        self.eval()

    def forward(self, x):
        return self.function(x, *self.parts)


class TracedGraph(CudaGraph):
    """On a CPU, a trace stands in for the recording: it too keeps the operations and forgets the Python."""

    def _waits(self):
        return nullcontext([])

    def _record(self, function, places):
        trace = make_fx(lambda *inputs: function(*inputs))(*places)
        result = trace(*places)

        def replay():
            for old, new in zip(tree_leaves(result), tree_leaves(trace(*places)), strict=True):
                old.copy_(new)

        return replay, places, result


def small_cnn(classes=4, channels=3, seed=0):
    """Untrained, with batch norm, and with scores that vary enough between images to use every class."""
    torch.manual_seed(seed)
    net = nn.Sequential(
        nn.Conv2d(channels, 6, 3, padding=1),
        nn.BatchNorm2d(6, momentum=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(6 * 16, classes),
        nn.BatchNorm1d(classes, momentum=1),
    )
    net(torch.rand(64, channels, 8, 8))
    return net.eval().to(DEVICE)


def labelled(net, count=12, channels=3, seed=1):
    """Random images, labelled as `net` sees them."""
    x = torch.rand(count, channels, 8, 8, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return x, uf.predict(net, x).argmax(1)


class Linear:
    """A two-class linear model, with images on which each norm's smallest change is known."""

    def __init__(self, count=40, shape=(3, 8, 8), seed=0, clipped=0.1):
        torch.manual_seed(seed)
        self.x = (torch.rand(count, *shape) * (1 + 2 * clipped) - clipped).clamp(0, 1).to(DEVICE)
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(self.x[0].numel(), 2)).eval().to(DEVICE)
        with torch.no_grad():
            self.model[1].bias -= self.model(self.x).mean(0)
            scores = self.model(self.x).double()
        self.y = scores.argmax(1)
        self.gap = (scores[:, 0] - scores[:, 1]).abs()
        weight = self.model[1].weight.detach().double()
        self.slope = weight[1 - self.y] - weight[self.y]

    def distance(self, kind, mask=None):
        """Each pixel follows the slope until [0, 1] stops it: alike, in proportion, or steepest first."""
        x, steep = self.x.flatten(1).double(), self.slope.abs()
        room = torch.where(self.slope > 0, 1 - x, x)
        if mask is not None:
            room = room * mask.to(x).expand_as(self.x).flatten(1)
        gains = (steep * room).view(self.x.shape).sum(1)
        if kind in (uf.L0, uf.Patch):
            sums = gains.flatten(1).sort(descending=True).values.cumsum(1)
            if kind is uf.Patch:
                sides = range(1, gains.shape[1] + 1)
                sums = torch.stack([gains.unfold(1, n, 1).unfold(2, n, 1).sum((3, 4)).amax((1, 2)) for n in sides], 1)
            return (sums < self.gap[:, None]).sum(1).add(1).double()
        if kind is uf.L1:
            steep, order = steep.sort(1, descending=True)
            gains = steep * room.gather(1, order)
            needed = self.gap[:, None] - (gains.cumsum(1) - gains)
            return (torch.minimum(needed, gains).clamp_min(0) / steep).sum(1)
        low, high = torch.zeros_like(self.gap), torch.full_like(self.gap, 1e3)
        for _ in range(60):
            middle = (low + high) / 2
            change = torch.minimum(middle[:, None] * (steep if kind is uf.L2 else 1), room)
            enough = (change * steep).sum(1) >= self.gap
            low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
        return norm_of(change, kind)


def within(examples, x, threat):
    """Whether each example is allowed, found without the library's own code."""
    if isinstance(threat, list):
        return torch.stack([within(examples, x, each) for each in threat]).any(0)
    change = examples - x
    fits = norm_of(change, type(threat)) <= (
        float("inf") if threat.radius is None else threat.radius * (1 + 1e-5) + 1e-6
    )
    outside = 0 * change if threat.mask is None else change * ~threat.mask.to(x.device)
    return fits & ~outside.flatten(1).any(1) & ((examples >= 0) & (examples <= 1)).flatten(1).all(1)


def meets(scores, labels, targets=None, top_k=1, abstain=None):
    """Whether the scores meet a goal, found without the library's own code."""
    if targets is not None:
        return scores.argmax(1) == targets
    return (scores.topk(top_k).indices != labels[:, None]).all(1) & (
        scores.argmax(1) != (-1 if abstain is None else abstain)
    )


def norm_of(change, kind):
    """Measured without the library's own code."""
    if kind is uf.L0:
        return change.any(1).sum((1, 2)).double()
    if kind is uf.Patch:
        places = [each.any(0).nonzero() for each in change]
        sides = [int((each.amax(0) - each.amin(0)).max()) + 1 if len(each) else 0 for each in places]
        return torch.tensor(sides, device=change.device).double()
    return change.double().flatten(1).norm({uf.Linf: float("inf"), uf.L2: 2, uf.L1: 1}[kind], dim=1)


def snapshot(model):
    """Everything about a model that an attack or an audit must leave alone."""
    return {
        "state": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "strides": [parameter.stride() for parameter in model.parameters()],
        "modules": [(type(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        "gradients": [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
    }
