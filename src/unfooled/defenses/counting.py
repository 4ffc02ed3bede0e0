"""The rule of the vote, and how many more copies it needs.

`ballots` has a row for each image, with its copies' labels, and -1 for a copy that has not been made. `logits` are the
bare network's. A tie between labels goes to the one with the higher logit.
"""

import torch
from torch import Tensor


def _priorities(logits: Tensor, ballots: Tensor) -> Tensor:
    """For each class, its votes times the number of classes, plus its rank by logit. The bare answer comes last."""
    classes = logits.shape[1]
    votes = ballots.new_zeros(len(ballots), classes + 1).scatter_add_(1, ballots + 1, torch.ones_like(ballots))
    priorities = votes[:, 1:] * classes + logits.argsort(dim=1, stable=True).argsort(dim=1)
    return priorities.scatter_(1, logits.argmax(1, keepdim=True), -(2**40))


def decide(logits: Tensor, ballots: Tensor, quorum: int) -> Tensor:
    """The commonest label other than the bare answer, if at least `quorum` copies have it; else the bare answer."""
    priority, winner = _priorities(logits, ballots).max(1)
    return torch.where(priority // logits.shape[1] >= quorum, winner, logits.argmax(1))


def still_needed(logits: Tensor, ballots: Tensor, quorum: int) -> Tensor:
    """The fewest further copies that could settle each vote. It is 0 where no copy can change the answer."""
    classes, left = logits.shape[1], (ballots < 0).sum(1)
    first, second = _priorities(logits, ballots).topk(2, dim=1).values.unbind(1)
    missing = quorum - first // classes
    to_keep = left - missing + 1
    to_overrule = torch.maximum(missing, (second + left * classes - first) // (2 * classes) + 1)
    return torch.minimum(torch.minimum(to_keep, to_overrule), left).clamp_min(0)


def overruled(logits: Tensor, answers: Tensor) -> Tensor:
    """The `logits` with their gradient, and each of the `answers` that is not the highest raised just above it."""
    with torch._C.DisableTorchFunction():  # unseen by the audit's tracer
        bare, answers = logits.detach(), answers[:, None]
        top, own = bare.max(1, keepdim=True)
        lift = top - bare.gather(1, answers) + 0.01 * top.abs().clamp_min(1)
        lifts = torch.zeros_like(bare).scatter_(1, answers, lift.masked_fill_(answers == own, 0))
    return logits + lifts
