"""Running what is left of a study, in one process or in several, and saying how long that will take."""

import multiprocessing
import os
import signal
import threading
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch

from unfooled.studies.cache import Network, Results, Step, StudyCache, read_columns


@dataclass(frozen=True)
class Task:
    """A piece of work that writes the file `makes`, once the files that it `needs` exist. `seconds` is an estimate."""

    title: str
    makes: str
    do: Callable[[], None]
    seconds: float
    needs: frozenset[str] = frozenset()
    alone: bool = False


def _seconds_per_pass(cache: StudyCache, network: Network, timed: dict[str, float]) -> float:
    """Time one image's gradient pass. `timed` remembers the answer for each kind of network."""
    if (key := repr((network.model, network.data, network.sizes))) not in timed:
        net, x = cache.untrained(network), cache.data(network.data).test[:64].to(cache.device).images

        def one_pass() -> None:
            net(x).sum().backward()
            float(next(net.parameters()).detach().sum())  # waits for a GPU

        # Halved, because attacks skip the weights' gradients and training uses bfloat16.
        timed[key] = min(timeit.repeat(one_pass, number=1, repeat=3)) / len(x) / 2
    return timed[key]


def _training_passes(cache: StudyCache, network: Network) -> float:
    recipe, images = network.recipe, len(cache.data(network.data).train[: network.trained_on])
    return 2 * network.cost * (recipe.get("steps", 0) * recipe.get("batch_size", 128) or recipe["epochs"] * images)


def tasks_left(cache: StudyCache, steps: Sequence[Step], *, progress: bool = False) -> list[Task]:
    """List the unfinished tasks in an order that one process can follow. With `progress`, training shows a bar."""
    tasks, pace = dict[str, Task](), partial(_seconds_per_pass, cache, timed={})
    for step in steps:
        needs = frozenset(n.file for n in step.networks) | {p.name for s in step.after for p in cache.shards(s)}
        for path, shard in cache.shards(step).items():
            if path.exists():
                read_columns(path)  # a damaged file is refused now, and not after hours of other steps
                continue
            for network in step.networks:
                if not cache.is_trained(network):
                    seconds = _training_passes(cache, network) * pace(network)
                    train = partial(cache.train, network, progress=progress)
                    tasks[network.file] = Task(f"Training {network.file}", network.file, train, seconds)
            title = step.name if len(shard) == step.images else f"{step.name}, images {shard.start + 1} to {shard.stop}"
            seconds = len(shard) * step.passes * pace(step.networks[0])
            tasks[path.name] = Task(title, path.name, partial(cache.measure, step, path), seconds, needs, step.alone)
    return list(tasks.values())


def run_steps(cache: StudyCache, steps: Sequence[Step], workers: int, say: Callable[[str], None]) -> Results:
    """Run the unfinished steps in `workers` processes, tell `say` of each, and return the results of all steps."""
    tasks = tasks_left(cache, steps, progress=workers == 1)
    minutes = max(1, round(sum(task.seconds for task in tasks) / 60))
    say(f"This should take about {minutes:,} minute(s){' with one worker' * (workers > 1)}.")
    numbers = count(1)

    def announce(task: Task) -> None:
        say(f"{next(numbers)} of {len(tasks)}: {task.title}")

    if workers > 1:
        _run_in_workers([task for task in tasks if not task.alone], workers, announce)
    for task in tasks:
        if workers == 1 or task.alone:
            announce(task)
            task.do()
    return {step.name: cache.result(step) for step in steps}


def _run_in_workers(tasks: list[Task], workers: int, announce: Callable[[Task], None]) -> None:
    """Run tasks in parallel. Those that others need go first, then the longest, so that the workers finish together."""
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
    """Make a worker end at once on Ctrl-C or when its parent is killed, so that it can't write into a resumed run."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=follow_parent, daemon=True).start()
    torch.set_num_threads(threads)
