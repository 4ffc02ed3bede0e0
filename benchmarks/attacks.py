"""Race each attack against its rivals on the reference models: time, passes, peak memory and strength.

    python benchmarks/attacks.py --out race.jsonl

Each finished heat is added to --out and skipped by the next run. docs/benchmarks.md has the set-up and the rules.
"""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import large
import torch
from common import Counted, hardware, measure, parser, reference_case
from rivals import OURS, Rival, rivals
from torch import Tensor, nn

import unfooled as uf
from unfooled.threats import NORMS

BATCH = 250  # for the rivals on a CPU, where it is faster than 1,000 at once
RADII = {
    "mnist_cnn_a_adv": {"linf": 0.3, "l2": 1.5, "l1": 10},
    "mnist_trades_smallcnn": {"linf": 0.3, "l2": 2.0, "l1": 10},
    "cifar_cnn_a_mix": {"linf": 2 / 255, "l2": 0.25, "l1": 4},
    "cifar_resnet2b": {"linf": 2 / 255, "l2": 0.25, "l1": 4},
    "cifar_resnet20": {"linf": 1 / 255, "l2": 0.1, "l1": 2},
}


def threats(name: str, norms: list[str], radius: Callable[[type[uf.Threat]], float]) -> Iterator[uf.Threat]:
    kinds = (NORMS[norm] for norm in norms if issubclass(NORMS[norm], OURS[name].norms))
    return (kind(None if OURS[name].smallest else radius(kind)) for kind in kinds)


@lru_cache(1)
def problem(folder: Path, name: str, count: int, device: str) -> tuple[nn.Module, Tensor, Tensor, Callable]:
    """A model, its images and labels, and a function that gives its radius in a norm."""
    if name in large.NAMES:
        model, x, y = large.load(name, count, device)
        return model, x, y, cache(lambda kind: large.radius(name, kind, model, x, y))
    return *reference_case(folder, name, count, device), lambda kind: RADII[name][kind.norm]


def run_rival(rival: Rival, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    """The rival's examples, after the one pass that checks them, and its passes."""
    counted, size = Counted(model), len(x) if x.is_cuda else BATCH
    examples = []
    for images, labels in zip(x.split(size), y.split(size), strict=True):
        examples.append(rival(counted, images, labels).detach())
        with torch.no_grad():
            counted(examples[-1]).argmax(1).ne(labels)
    return torch.cat(examples), counted.passes


def run_ours(attack: Any, threat: uf.Threat, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    result = attack(model, x, y, threat)
    return result.examples, result.passes.total


def strength(model: nn.Module, x: Tensor, y: Tensor, examples: Tensor, threat: uf.Threat) -> float:
    """Survivors or, without a radius, the median distance: lower is stronger. One check serves all contenders."""
    with torch.no_grad():
        right = torch.cat([model(batch) for batch in x.split(BATCH)]).argmax(1) == y
        fooled = torch.cat([model(batch) for batch in examples.clamp(0, 1).split(BATCH)]).argmax(1) != y
    distance = threat.measure(examples - x)
    if threat.radius is None:
        return float(distance.masked_fill(~fooled, math.inf)[right].median())
    return int((right & ~(fooled & (distance <= threat.radius * 1.001))).sum())


def contending(results: dict[str, Any]) -> list[str]:
    """A heat's fastest rival and, if another was over 2% stronger, the strongest."""
    others = {who: result for who, result in results.items() if who != "unfooled"}
    fastest, strongest = (min(others, key=lambda who: others[who][key]) for key in ("seconds", "strength"))
    return [fastest, strongest] if others[fastest]["strength"] > 1.02 * others[strongest]["strength"] else [fastest]


def heat(name: str, threat: uf.Threat, model: nn.Module, x: Tensor, y: Tensor, only: list[str]) -> dict[str, Any]:
    """Every contender in turn, on the same images."""
    contenders = {"unfooled": partial(run_ours, OURS[name], threat)}
    contenders |= {who: partial(run_rival, rivals(name, threat)[who]) for who in only}
    results = {}
    for who, run in contenders.items():
        torch.manual_seed(0)
        took = measure(partial(run, model, x, y), x.device.type, at_least=0.2)
        examples, passes = took.result
        results[who] = {
            "seconds": took.seconds,
            "passes": passes / len(examples),
            "megabytes": took.megabytes,
            "strength": strength(model, x, y, examples, threat),
        }
    return results


def summary(heats: list[dict[str, Any]]) -> str:
    """One row for each attack, norm and size, over the models."""
    lines = [
        "| attack | norm | images | × fastest rival | its worst model | × Foolbox | × fewer passes | × less memory "
        "| within 2% on |",
        "|" + " --- |" * 9,
    ]
    groups = defaultdict(list)
    for each in heats:
        groups[list(OURS).index(each["attack"]), each["norm"], each["size"]].append(each)
    for (_, norm, size), group in sorted(groups.items()):
        ratios, strong = defaultdict(list), 0
        for each in group:
            others = dict(each["results"])
            ours, fastest = others.pop("unfooled"), min(others.values(), key=lambda result: result["seconds"])
            ratios["time"].append(fastest["seconds"] / ours["seconds"])
            ratios["passes"].append(fastest["passes"] / ours["passes"])
            ratios["memory"].append(max(fastest["megabytes"], 1) / max(ours["megabytes"], 1))
            if "foolbox" in others:
                ratios["foolbox"].append(others["foolbox"]["seconds"] / ours["seconds"])
            best = min(result["strength"] for result in others.values())
            smallest = OURS[each["attack"]].smallest
            strong += ours["strength"] <= (1.02 * best if smallest else best + 0.02 * each["images"])
        mean = {key: f"{geometric_mean(values):.1f}" for key, values in ratios.items()}
        fewest = min(each["images"] for each in group)
        images = f"{size}" if fewest == size else f"{fewest}–{max(each['images'] for each in group)}"
        lines.append(
            f"| {group[0]['attack']} | {norm} | {images} | {mean['time']} | {min(ratios['time']):.2f} | "
            f"{mean.get('foolbox', '')} | {mean['passes']} | {mean['memory']} | {strong} of {len(group)} |"
        )
    return "\n".join(lines)


def main() -> None:
    options = parser(__doc__, large.NAMES)
    options.add_argument("--norms", nargs="+", default=list(NORMS), choices=list(NORMS))
    options.add_argument("--rivals", nargs="+", help="race only these libraries")
    options.add_argument("--attacks", nargs="+", default=list(OURS), choices=list(OURS))
    options.add_argument("--images", nargs="+", type=int, default=[16, 1000])
    options.add_argument("--limit", type=float, default=600, help="use fewer images where a rival needs more seconds")
    options.add_argument("--best-rivals", action="store_true", help="race only the best of the smaller heat again")
    options.add_argument("--out", type=Path, required=True)
    args = options.parse_args()
    warnings.simplefilter("ignore")
    heats = [json.loads(line) for line in args.out.read_text().splitlines()] if args.out.exists() else []
    print(hardware(args.device))
    for size, model_name, name in product(sorted(args.images), args.models, args.attacks):
        model, x, y, radius = problem(args.reference, model_name, size, args.device)
        if x.is_cuda:  # starting CUDA's libraries is nobody's time
            model(x.clone().requires_grad_()).sum().backward()
        for threat in threats(name, args.norms, radius):
            key = {"attack": name, "norm": threat.norm, "model": model_name}
            earlier = [each for each in heats if key.items() <= each.items()]
            if any(each["size"] == size for each in earlier):
                continue
            count, only = size, [who for who in rivals(name, threat) if who in (args.rivals or [who])]
            if not only:
                continue
            if earlier and args.device == "cpu":  # the smaller heat tells how long each rival will need
                only = contending(earlier[-1]["results"]) if args.best_rivals else only
                pace = max(earlier[-1]["results"][who]["seconds"] for who in only) / earlier[-1]["images"]
                count = min(size, max(earlier[-1]["images"], int(args.limit / pace)))
            results = heat(name, threat, model, x[:count], y[:count], only)
            heats.append({**key, "size": size, "images": count, "results": results})
            with args.out.open("a") as file:
                print(json.dumps(heats[-1]), file=file)
            print(f"{name} {threat} on {model_name}, {count} images")
            for who, result in results.items():
                row = "{seconds:9.4f} s {passes:8.1f} passes {megabytes:6.0f} MB  strength {strength:.4g}"
                print(f"  {who:13}{row.format(**result)}", flush=True)
    print(summary(heats))


if __name__ == "__main__":
    main()
