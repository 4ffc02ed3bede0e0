"""Begin every stage of a study at `paper` scale, to see that it starts and how much memory it takes.

    python benchmarks/rehearsal.py kernel-vote --device cuda

The networks and the batches have their full size. Training stops after a few steps, and a measurement after a few
passes through its network. Of the stages that differ only in their seed, one is run.
"""

import argparse
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from common import hardware, header, measure, row
from torch import Tensor, nn

import unfooled as uf
from unfooled.studies import SCALES
from unfooled.studies.cache import Columns, Network, Step, StudyCache
from unfooled.studies.reproducing import STUDIES
from unfooled.studies.schedule import tasks_left


class Enough(BaseException):
    """Not an Exception, which the audit would take for the model's."""


@dataclass(frozen=True)
class Rehearsal(StudyCache):
    steps: int
    passes: int

    def train(self, network: Network, *, progress: bool = False) -> None:
        recipe = {name: value for name, value in network.recipe.items() if name != "epochs"}
        super().train(short := replace(network, recipe=recipe | {"steps": self.steps}))
        (self.networks / short.file).rename(self.networks / network.file)

    def measure(self, step: Step, path: Path) -> None:
        left = self.passes

        def stop_in_time(module: nn.Module, inputs: tuple[Tensor]) -> None:
            nonlocal left
            if isinstance(module, uf.models.Normalize) and (left := left - max(len(inputs[0]), 100)) < 0:
                raise Enough

        with nn.modules.module.register_module_forward_pre_hook(stop_in_time), suppress(Enough):
            super().measure(step, path)

    def result(self, step: Step) -> Columns:
        """Only a vote's settings are ever read. The defaults take the most memory."""
        return {"settings": [{}]}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("study", choices=list(STUDIES))
    options.add_argument("--device", default="cuda")
    options.add_argument("--scale", default="paper", choices=list(SCALES))
    options.add_argument("--steps", type=int, default=200, help="of training; the vote needs every class learnt")
    options.add_argument("--passes", type=int, default=30_000, help="in images; a batch counts as at least 100")
    args = options.parse_args()
    print(hardware(args.device))
    with tempfile.TemporaryDirectory() as folder:
        cache = Rehearsal(Path(folder), Path(folder), None, torch.device(args.device), args.steps, args.passes)
        steps = STUDIES[args.study].steps(cache, replace(SCALES[args.scale], seeds=1))
        header("stage", "peak memory, MB")
        for task in tasks_left(cache, steps):
            if not re.search(r", images (?!1 )", task.title):  # a step's later shards are like its first
                row(task.title, f"{measure(task.do, args.device).megabytes:,.0f}")


if __name__ == "__main__":
    main()
