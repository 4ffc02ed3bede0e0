"""Run AutoAttack on the cases that have no record yet, and add its results to autoattack.jsonl.

    python benchmarks/rival_record.py --images 300

A record has the images that each of AutoAttack's four attacks broke, its passes, and its time with the hardware.
"""

import argparse
import json
import time
import warnings
from pathlib import Path
from typing import Any

import cases
import torch
from common import Counted, hardware
from torch import Tensor

import unfooled as uf

RECORDS = Path(__file__).parent / "autoattack.jsonl"


def stored(case: cases.Case, count: int) -> dict[str, Any] | None:
    """The record of `case` on the fewest images that include the first `count`."""
    records = map(json.loads, RECORDS.read_text().splitlines() if RECORDS.exists() else [])
    wanted = case.model, case.threat.norm, case.threat.eps
    fitting = [r for r in records if (r["model"], r["norm"], r["eps"]) == wanted and r["images"] >= count]
    return min(fitting, key=lambda record: record["images"], default=None)


def survivors(record: dict[str, Any], count: int) -> set[int]:
    """Which of the first `count` images AutoAttack left."""
    return set(range(count)).difference(record["misclassified"], *record["broken"].values())


def run(case: cases.Case, count: int, device: str) -> dict[str, Any]:
    """The `standard` version. Its attacks run one at a time on what the last one left, as they do inside it."""
    from pyautoattack import AutoAttack

    model, x, y = case.load(count, device)
    auto = AutoAttack(Counted(model), norm=type(case.threat).__name__, eps=case.threat.eps, seed=0, device=device)

    def wrong(images: Tensor, index: Tensor) -> Tensor:
        return uf.predict(model, images.clamp(0, 1)).argmax(1) != y[index]

    left = torch.arange(count, device=device)
    record = {"model": case.model, "norm": case.threat.norm, "eps": case.threat.eps, "images": count}
    record |= {"misclassified": left[wrong(x, left)].tolist(), "broken": {}}
    left, began = left[~wrong(x, left)], time.perf_counter()
    cpu_began = time.process_time()
    for attack in list(auto.attacks_to_run):
        if len(left):
            auto.attacks_to_run = [attack]
            examples = auto.run_standard_evaluation(x[left], y[left], batch_size=count if x.is_cuda else 250)[0]
            broken = wrong(examples, left)
            record["broken"][attack], left = left[broken].tolist(), left[~broken]
    times = {"seconds": round(time.perf_counter() - began, 1), "cpu_seconds": round(time.process_time() - cpu_began, 1)}
    return record | times | {"passes": auto.model.passes, "hardware": hardware(device)}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--images", type=int, default=300)
    cases.add_options(options)
    args = options.parse_args()
    warnings.simplefilter("ignore")
    for case in cases.chosen(args):
        if not stored(case, args.images):
            record = run(case, args.images, args.device)
            with RECORDS.open("a") as file:
                print(json.dumps(record, separators=(",", ":")), file=file)
            print(case.model, case.threat, f"{record['seconds']:.0f} s", flush=True)


if __name__ == "__main__":
    main()
