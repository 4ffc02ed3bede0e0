"""Attacks that need no gradient from the model: a polish, a part of the self-check, and the fallback."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.attacks.boundary import Walk, starting_rows
from unfooled.attacks.engine import Job, Rows, Rule, search, where
from unfooled.attacks.judge import Judge
from unfooled.attacks.square import Square
from unfooled.attacks.targeted import softened
from unfooled.evaluation.schedule import Effort
from unfooled.evaluation.scheduler import Scheduler
from unfooled.evaluation.stage_log import StageLog
from unfooled.gradients import losses
from unfooled.models import CNN
from unfooled.runtime.view import View
from unfooled.threats import L1, L2, Linf

POLISHED, POLISH_QUERIES = 12, 250  # images at a time, and queries for each
NEARLY = 0.03  # the share of its clean margin that an all but broken image has left


class _Spots(Rule):
    """Random search in L1, which Square does not have: push one spot toward 0 or 1, and project."""

    needs_gradient = False

    def advance(self, rows: Rows, step: int) -> Tensor:
        self.early_stop = self.job.judge.draws == 1
        x, generator = rows.best.flatten(1), self.job.generator
        spots = torch.randint(x.shape[1], (len(x), 1), generator=generator, device=x.device)
        return self.threat.project(x.scatter(1, spots, 1 - x.gather(1, spots).round()).view_as(rows.x), rows.origin)


def search_by_scores(job: Job, index: Tensor, queries: int, *, from_best: bool = False) -> None:
    """Random search on the images `index`, afresh or, with smaller patches, from their best examples so far."""
    if not len(index) or job.expired():
        return
    rows = job.rows(index, job.judge.examples[index] if from_best else None)
    if isinstance(job.judge.threat, L1):
        search(_Spots(job, queries), rows)
    elif from_best:
        search(Square(queries, patch=0.3, early_stop=job.judge.draws == 1, give_up=False).rule(job), rows)
    else:
        search(Square(queries, early_stop=job.judge.draws == 1).begin(job, rows), rows)


def nearly_broken(judge: Judge, clean_margins: Tensor, share: float) -> Tensor:
    """The survivors that have less than `share` of their clean margin left, the smallest margin first."""
    index = where(~judge.broken & (judge.cost < share * clean_margins))
    return index[judge.cost[index].argsort(stable=True)]


def polish(job: Job, log: StageLog, clean_margins: Tensor) -> None:
    """Flip patches of the examples that all but succeed. Where units are inactive, no gradient points that way."""
    judge = job.judge
    if isinstance(judge.threat, Linf) and judge.draws == 1:
        with log.stage("polish without gradients"):
            while (
                len(index := nearly_broken(judge, clean_margins, NEARLY)[:POLISHED].sort().values) and not job.expired()
            ):
                search_by_scores(job, index, POLISH_QUERIES, from_best=True)
                if not judge.broken[index].any():
                    break


def fall_back(job: Job, effort: Effort, log: StageLog, *, decisions_only: bool) -> None:
    """Transfer from a substitute model, and then search by its scores or its decisions."""
    judge = job.judge
    if judge.broken.all():
        return
    if min(judge.images.shape[2:]) >= 4:
        with log.stage("queries to train a substitute"):
            substitute = _train_substitute(job, min(effort.queries, 2000), decisions_only)
        Scheduler(replace(job, view=substitute, slack=None), effort, log, " on a substitute").run()
    if not decisions_only:
        with log.stage("search by scores"):
            search_by_scores(job, where(~judge.broken), effort.queries)
    elif judge.draws == 1:
        with log.stage("search by decisions"):
            walk = Walk(job, effort.queries)
            walk.threat = L2()  # its own geometry; the judge projects what it finds into the real threat
            found = search(walk, starting_rows(job, where(~judge.broken)))
            # The shortest way to the boundary points along the gradient, so one full step that way may fit better.
            if len(found):
                origin = judge.images[found.index]
                judge.offer(found.index, judge.threat.step(origin, found.best - origin, judge.threat.eps))


def _train_substitute(job: Job, steps: int, decisions_only: bool) -> View:
    """A small network trained to answer as the model does, around the images that are being attacked."""
    images, real = job.judge.images, job.view
    clean = real.scores(images).nan_to_num(0, 0, 0)
    net = CNN(images.shape[1:], clean.shape[1]).to(images)
    substitute = View(net, real.batch_size, exact=False)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for step in range(steps):
        if job.expired():
            break
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / steps)
        chosen = torch.randint(len(images), (64,), generator=job.generator, device=images.device)
        origin = images[chosen]
        share = torch.rand(len(origin), 1, 1, 1, generator=job.generator, device=origin.device, dtype=origin.dtype)
        if step % 2:  # along the substitute's own attack, where its mistakes matter
            gradient = substitute.gradient(origin, losses.margin_loss, job.judge.classes[chosen])[1]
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
        torch.clear_autocast_cache()  # the caller's autocast would go on using the first weights
    return softened(substitute, images, job.generator)
