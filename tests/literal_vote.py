"""The kernel vote step by step, as its paper has it: every copy, the whole network at each step, PyTorch's RMSprop."""

from collections import Counter
from contextlib import ExitStack

import torch
import torch.nn.functional as F


def smoothed(x):
    windows = F.pad(x, (0, 1, 0, 1), "replicate").unfold(2, 2, 1).unfold(3, 2, 1).flatten(4)
    return windows.sort(4).values[..., 1:3].mean(4)


def kernels(net, x, settings):
    found = {}

    def hook(name):
        def note(module, inputs, output):
            maps = output.clone().flatten(2)
            found.setdefault(name, (maps @ maps.mT + settings.e) ** settings.d)

        return note

    with ExitStack() as hooks:
        for name in settings.layers:
            hooks.enter_context(net.get_submodule(name).register_forward_hook(hook(name)))
        net(x)
    return found


def transformed(net, origin, samples, noise, settings):
    with torch.no_grad():
        targets = kernels(net, samples, settings)
    x = (origin + settings.c2 * noise).clamp(0, 1).requires_grad_()
    rho = {"alpha" if settings.rho_is == "decay" else "momentum": settings.rho}
    optimizer = torch.optim.RMSprop([x], settings.learning_rate, eps=1e-30, **rho)
    for _ in range(settings.steps):
        loss = sum((kernel - targets[name]).square().sum() for name, kernel in kernels(net, x, settings).items())
        (x.grad,) = torch.autograd.grad(loss, x)
        optimizer.step()
        with torch.no_grad():
            x.copy_(settings.confine(x, origin))
    return x.detach()


def answer(logits, ballots, quorum):
    """For one image, from lists."""
    bare = logits.index(max(logits))
    against = Counter(ballot for ballot in ballots if ballot != bare)
    leader = max(against, key=lambda label: (against[label], logits[label]), default=bare)
    return leader if against[leader] >= quorum else bare


def literal_vote(vote, x, draws, batch=64):
    """Each image's answer, and its copies."""
    net, classes = vote.net, draws.samples.shape[1]
    columns = (
        smoothed(x).repeat_interleave(classes, 0),
        vote.samples[draws.samples.flatten()],
        draws.noise.flatten(0, 1),
    )
    parts = zip(*(column.split(batch) for column in columns), strict=True)
    copies = torch.cat([transformed(net, *part, vote.transformation) for part in parts])
    with torch.no_grad():
        logits, ballots = (torch.cat([net(part) for part in each.split(batch)]) for each in (x, copies))
    rows = zip(logits.tolist(), ballots.argmax(1).view(len(x), -1).tolist(), strict=True)
    return torch.tensor([answer(*row, vote.quorum) for row in rows]), copies.unflatten(0, (len(x), -1))
