"""Attacks that need no gradient from the model: a check on the gradient attacks, and the fallback where they fail."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.attacks import losses
from unfooled.attacks.boundary import Walk, starting_rows
from unfooled.attacks.loop import Job, Rows, Rule, search, where
from unfooled.attacks.square import Square
from unfooled.attacks.view import View
from unfooled.evaluation.effort import Effort
from unfooled.evaluation.record import Finding
from unfooled.evaluation.triage import Ledger, Triage
from unfooled.models import CNN
from unfooled.threats import L1, L2, Linf

CHECKED, CHECK_QUERIES = 12, 40
NEARLY = 0.03  # the share of its clean gap that an all but broken image has left
POLISH = Square(150, patch=0.3, give_up=False)


class _Spots(Rule):
    """Random search in L1, which Square does not have: push one spot toward 0 or 1, and project."""

    needs_gradient = False

    def advance(self, rows: Rows, step: int) -> Tensor:
        self.early_stop = self.job.judge.draws == 1
        x, generator = rows.best.flatten(1), self.job.generator
        spots = torch.randint(x.shape[1], (len(x), 1), generator=generator, device=x.device)
        return self.threat.project(x.scatter(1, spots, 1 - x.gather(1, spots).round()).view_as(rows.x), rows.origin)


def _search_by_scores(job: Job, index: Tensor, queries: int) -> None:
    rows = job.rows(index)
    if len(rows):
        square = Square(queries, early_stop=job.judge.draws == 1)
        search(_Spots(job, queries) if isinstance(job.judge.threat, L1) else square.begin(job, rows), rows)


def _closest(job: Job, among: Tensor) -> Tensor:
    index = where(among)
    return index[job.judge.cost[index].argsort(stable=True)[:CHECKED]].sort().values


def polish(job: Job, ledger: Ledger, clean_gap: Tensor) -> None:
    """Flip patches of the examples that all but succeed. Where units are dead, no gradient points that way."""
    judge = job.judge
    if isinstance(judge.threat, Linf) and judge.draws == 1:
        with ledger.stage("polish without gradients"):
            while len(index := _closest(job, ~judge.broken & (judge.cost < NEARLY * clean_gap))) and not job.expired():
                search(POLISH.rule(job), job.rows(index, judge.examples[index]))
                if not judge.broken[index].any():
                    break


def check(job: Job, ledger: Ledger, clean_gap: Tensor) -> Finding | None:
    """A short blind search on the closest survivors. If gradients work, it gets nowhere near what they reached."""
    judge = job.judge
    index = _closest(job, ~judge.broken)
    cost, fooled = judge.cost[index], judge.fooled[index]
    with ledger.stage("check without gradients"):
        _search_by_scores(job, index, CHECK_QUERIES)
    better = judge.fooled[index] - fooled > 0.5
    if judge.draws == 1:
        better |= cost - judge.cost[index] > 0.1 * (clean_gap[index] - cost) + (job.slack or 0)
    if better.sum() < max(2, len(index) / 4):
        return None
    message = (
        f"{CHECK_QUERIES} blind queries did better than all the gradient steps on {int(better.sum())} of the "
        f"{len(index)} closest survivors, so the gradients mislead. Attacks without them were added, which are weaker."
    )
    return Finding(code="gradient-free-wins", message=message, resolved=False)


def fall_back(job: Job, effort: Effort, ledger: Ledger, *, decisions_only: bool) -> None:
    """Transfer from an imitation of the model, and then search by its scores or its decisions."""
    judge = job.judge
    if judge.broken.all():
        return
    if min(judge.images.shape[2:]) >= 4:
        with ledger.stage("queries to train an imitation"):
            imitation = _imitate(job, min(effort.queries, 2000), decisions_only)
        Triage(replace(job, view=imitation, slack=None), effort, ledger, " on an imitation").run()
    if not decisions_only:
        with ledger.stage("search by scores"):
            _search_by_scores(job, where(~judge.broken), effort.queries)
    elif judge.draws == 1:
        with ledger.stage("search by decisions"):
            walk = Walk(job, effort.queries)
            walk.threat = L2()  # its own geometry; the judge projects what it finds into the real threat
            found = search(walk, starting_rows(job, where(~judge.broken)))
            # The shortest way to the boundary points along the gradient, so one full step that way may fit better.
            if len(found):
                origin = judge.images[found.index]
                judge.offer(found.index, judge.threat.step(origin, found.best - origin, judge.threat.eps))


def _imitate(job: Job, steps: int, decisions_only: bool) -> View:
    """A small network trained to answer as the model does, around the images that are being attacked."""
    images, real = job.judge.images, job.view
    clean = real.scores(images).nan_to_num(0, 0, 0)
    net = CNN(images.shape[1:], clean.shape[1]).to(images)
    imitation = View(net, real.batch_size, exact=False)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for step in range(steps):
        if job.expired():
            break
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / steps)
        chosen = torch.randint(len(images), (64,), generator=job.generator, device=images.device)
        origin = images[chosen]
        share = torch.rand(len(origin), 1, 1, 1, generator=job.generator, device=origin.device, dtype=origin.dtype)
        if step % 2:  # along the imitation's own attack, where its mistakes matter
            gradient = imitation.gradient(origin, losses.margin, job.judge.classes[chosen])[1]
            x = job.judge.threat.step(origin, gradient, 3 * job.judge.threat.eps * share.flatten()).clamp_(0, 1)
        else:
            x = Linf(0.2).sample(torch.lerp(origin, origin.roll(1, 0), 0.6 * share), job.generator)
        answers = real.scores(x).nan_to_num(0, 0, 0).to(x.dtype)
        if decisions_only:
            loss = F.cross_entropy(net(x), answers.argmax(1))
        else:
            loss = F.mse_loss(net(x), (answers - answers.mean(1, keepdim=True)) / clean.std().clamp_min(1e-30))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return imitation
