"""PGD and APGD, line by line from their papers, with no shortcut. Each says which images any of its points broke."""

import math

import torch
import torch.nn.functional as F


def each(values):
    return values.view(-1, 1, 1, 1)


def length(v):
    return each(v.flatten(1).norm(dim=1)).clamp_min(1e-30)


def direction(gradient, norm):
    return gradient.sign() if norm == "linf" else gradient / length(gradient)


def project(x, clean, eps, norm):
    change = x - clean
    change = change.clamp(-eps, eps) if norm == "linf" else change * (eps / length(change)).clamp_max(1)
    return (clean + change).clamp(0, 1)


def look(model, x, y):
    """The loss, its gradient, and whether the model is fooled."""
    x = x.detach().requires_grad_()
    loss = F.cross_entropy(scores := model(x), y, reduction="none")
    return loss.detach(), torch.autograd.grad(loss.sum(), x)[0], scores.argmax(1) != y


def pgd(model, clean, y, start, eps, norm, steps, size):
    x, broken = start, look(model, clean, y)[2]
    for _ in range(steps + 1):
        _, gradient, fooled = look(model, x, y)
        x, broken = project(x + size * direction(gradient, norm), clean, eps, norm), broken | fooled
    return broken


def apgd(model, clean, y, start, eps, norm, steps):
    """Algorithm 1 of Croce and Hein 2020."""
    shares = [0, 0.22]
    while shares[-1] < 1:
        shares.append(shares[-1] + max(shares[-1] - shares[-2] - 0.03, 0.06))
    checkpoints = [math.ceil(round(share * steps, 6)) for share in shares]
    x = before = start
    loss, gradient, fooled = look(model, x, y)
    broken, size = fooled | look(model, clean, y)[2], torch.full_like(loss, 2 * eps)
    best, best_loss, best_gradient = x, loss, gradient
    gains, size_then, best_then = torch.zeros_like(loss), size * math.nan, loss
    for k in range(1, steps + 1):
        z, share = project(x + each(size) * direction(gradient, norm), clean, eps, norm), 0.75 if k > 1 else 1
        before, x = x, project(x + share * (z - x) + (1 - share) * (x - before), clean, eps, norm)
        last, (loss, gradient, fooled) = loss, look(model, x, y)
        broken, gains, higher = broken | fooled, gains + (loss > last), loss > best_loss
        best, best_gradient = torch.where(each(higher), x, best), torch.where(each(higher), gradient, best_gradient)
        best_loss = torch.maximum(loss, best_loss)
        if k in checkpoints:
            stretch = k - checkpoints[checkpoints.index(k) - 1]
            halve = (gains <= 0.75 * stretch) | ((size == size_then) & (best_loss == best_then))
            gains, size_then, best_then, size = 0 * gains, size, best_loss, torch.where(halve, size / 2, size)
            x, gradient = torch.where(each(halve), best, x), torch.where(each(halve), best_gradient, gradient)
    return broken
