"""Doing what is left of a study, in one process or in several, and saying how long that will take."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import torch

from unfooled.studies.cache import Network, Results, Step, StudyCache, read_columns


@dataclass(frozen=True)
class Task:
    """It makes the file `makes`, once those that it `needs` are there. `seconds` is a rough guess."""

    title: str
    makes: str
    do: Callable[[], None]
    seconds: float
    needs: frozenset[str] = frozenset()
    alone: bool = False


class _Paces(dict[str, float]):
    """Seconds for one image's gradient pass, timed once for each kind of network."""

    def of(self, shop: StudyCache, network: Network) -> float:
        if (key := repr((network.model, network.data, network.sizes))) not in self:
            net, some = shop.untrained(network), shop.data(network.data).test[:64].to(shop.device)
            times = []
            for _ in range(3):
                began = time.perf_counter()
                net(some.images).sum().backward()
                float(next(net.parameters()).detach().sum())  # waits for a GPU
                times.append(time.perf_counter() - began)
            self[key] = min(times) / len(some) / 2  # attacks skip the weights' gradients, and training has bfloat16
        return self[key]


def _training_passes(shop: StudyCache, network: Network) -> float:
    recipe, images = network.recipe, len(shop.data(network.data).train[: network.trained_on])
    return 2 * network.cost * (recipe.get("steps", 0) * recipe.get("batch_size", 128) or recipe["epochs"] * images)


def tasks_left(shop: StudyCache, steps: Sequence[Step], *, progress: bool = False) -> list[Task]:
    """In an order in which one process can do them. With `progress`, training shows its bar."""
    tasks, paces = dict[str, Task](), _Paces()
    for step in steps:
        needs = frozenset(n.file for n in step.networks) | {p.name for s in step.after for p in shop.parts(s)}
        for path, part in shop.parts(step).items():
            if path.exists():
                read_columns(path)  # a damaged one is refused now, and not after hours of other steps
                continue
            for network in step.networks:
                if not shop.is_trained(network):
                    seconds = _training_passes(shop, network) * paces.of(shop, network)
                    train = partial(shop.train, network, progress=progress)
                    tasks[network.file] = Task(f"Training {network.file}", network.file, train, seconds)
            title = step.name if len(part) == step.images else f"{step.name}, images {part.start + 1} to {part.stop}"
            seconds = len(part) * step.passes * paces.of(shop, step.networks[0])
            tasks[path.name] = Task(title, path.name, partial(shop.measure, step, path), seconds, needs, step.alone)
    return list(tasks.values())


def finish(shop: StudyCache, steps: Sequence[Step], workers: int, say: Callable[[str], None]) -> Results:
    """Do the steps that are not done, and return the results of all."""
    tasks = tasks_left(shop, steps, progress=workers == 1)
    minutes = max(1, round(sum(task.seconds for task in tasks) / 60))
    say(f"This should take about {minutes:,} minute(s){' with one worker' * (workers > 1)}.")
    numbers = iter(range(1, len(tasks) + 1))

    def announce(task: Task) -> None:
        say(f"{next(numbers)} of {len(tasks)}: {task.title}")

    if workers > 1:
        _share([task for task in tasks if not task.alone], workers, announce)
    for task in tasks:
        if workers == 1 or task.alone:
            announce(task)
            task.do()
    return {step.name: shop.result(step) for step in steps}


def _share(tasks: list[Task], workers: int, announce: Callable[[Task], None]) -> None:
    """Those that others wait for go first, and then the longest, so that the workers finish together."""
    unmade, wanted = {task.makes for task in tasks}, {name for task in tasks for name in task.needs}
    waiting = sorted(tasks, key=lambda task: (task.makes not in wanted, -task.seconds))
    running: dict[Future[None], Task] = {}
    threads = max(1, torch.get_num_threads() // workers)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (threads,)) as pool:
        while unmade:
            for task in [task for task in waiting if not task.needs & unmade][: workers - len(running)]:
                announce(task)
                waiting.remove(task)
                running[pool.submit(task.do)] = task
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                unmade.remove(running.pop(future).makes)


def _start_worker(threads: int) -> None:
    """A worker ends at once on Ctrl-C, and when its parent is killed: it must not write beside a resumed run."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=follow_parent, daemon=True).start()
    torch.set_num_threads(threads)
