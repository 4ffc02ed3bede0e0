"""The audit against AutoAttack, on the cases of the reference folder's autoattack.json.

python benchmarks/audit.py strength    survivors for three seeds, against AutoAttack's stored results
python benchmarks/audit.py speed       time and passes, against pyautoattack in the same run
python benchmarks/audit.py scaling     time and memory, from 1,000 to 10,000 images
"""

import argparse
import json
import warnings
from collections.abc import Iterable
from functools import partial
from itertools import starmap
from statistics import geometric_mean
from typing import Any

from common import Counted, hardware, header, measure, parser, reference_case, row
from torch import Tensor, nn

import unfooled as uf
from unfooled.threats import NORMS

SEEDS = (0, 1, 2)


def strength(cases: list[dict[str, Any]], args: argparse.Namespace) -> None:
    header("model", "threat", "images", "AutoAttack leaves", "the audit leaves (3 seeds)", "× fewer passes", "trusted")
    for case in cases:
        inputs = reference_case(args.reference, case["model"], case["images"], args.device)
        reports = [uf.audit(*inputs, case["threat"], effort=args.effort, seed=seed) for seed in SEEDS]
        passes = sum(report.forward_passes + report.backward_passes for report in reports) / len(SEEDS)
        survivors = ", ".join(str(int(report.robust.sum())) for report in reports)
        ratio, trusted = (case["forward"] + case["backward"]) / passes, sum(report.trusted for report in reports)
        row(case["model"], case["threat"], case["images"], case["robust"], survivors, f"{ratio:.0f}", f"{trusted} of 3")


def race(entries: Iterable[tuple[str, nn.Module, Tensor, Tensor, uf.Threat]], args: argparse.Namespace) -> None:
    from pyautoattack import AutoAttack

    header("model", "threat", "images", "survivors (AutoAttack, audit)", "seconds", "× faster", "× fewer passes")
    ratios = []
    for name, model, x, y, threat in entries:
        ours = measure(partial(uf.audit, model, x, y, threat, effort=args.effort), args.device, at_least=2)
        auto = AutoAttack(
            counted := Counted(model), norm=type(threat).__name__, eps=threat.eps, seed=0, device=x.device
        )
        theirs = measure(
            partial(auto.run_standard_evaluation, x, y, batch_size=len(x) if x.is_cuda else 250), args.device
        )
        left = int((uf.predict(model, theirs.result[0].clamp(0, 1)).argmax(1) == y).sum())
        ratios.append(
            (theirs.seconds / ours.seconds, counted.passes / (ours.result.forward_passes + ours.result.backward_passes))
        )
        times = f"{theirs.seconds:.0f}, {ours.seconds:.2f}"
        row(name, threat, len(x), f"{left}, {int(ours.result.robust.sum())}", times, *(f"{r:.0f}" for r in ratios[-1]))
    row("geometric mean", "", "", "", "", *(f"{geometric_mean(column):.0f}" for column in zip(*ratios, strict=True)))


def speed(cases: list[dict[str, Any]], args: argparse.Namespace) -> None:
    inputs = (reference_case(args.reference, c["model"], args.images or c["images"], args.device) for c in cases)
    race(((case["model"], *each, case["threat"]) for case, each in zip(cases, inputs, strict=True)), args)


def trained(_cases: list[dict[str, Any]], args: argparse.Namespace) -> None:
    def entry(data_name: str, rule: str | None, threat: uf.Threat) -> tuple[str, nn.Module, Tensor, Tensor, uf.Threat]:
        data = uf.data.load(data_name)
        net = uf.models.build("cnn", shape=data.shape, width=8)
        uf.train(uf.feedback.convert(net, rule) if rule else net, data, epochs=3, device=args.device, progress=False)
        test = data.test[: args.images or 200].to(args.device)
        return f"cnn, {data_name}, {rule or 'backpropagation'}", net, test.images, test.labels, threat

    race(
        starmap(entry, [("mnist", None, uf.Linf(0.1)), ("mnist", "fa", uf.L1(8)), ("cifar10", None, uf.L2(0.1))]), args
    )


def scaling(cases: list[dict[str, Any]], args: argparse.Namespace) -> None:
    header("model", "threat", "× time", "more memory, MB", "more examples, MB")
    for case in (case for case in cases if case["images"] == 1000):
        model, x, y = reference_case(args.reference, case["model"], 10_000, args.device)
        runs = (partial(uf.audit, model, x[:count], y[:count], case["threat"]) for count in (1000, 10_000))
        few, many = (measure(run, args.device, at_least=3) for run in runs)
        growth = f"{many.seconds / few.seconds:.1f}", f"{many.megabytes - few.megabytes:.0f}"
        row(case["model"], case["threat"], *growth, f"{x[1000:].nbytes / 2**20:.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (strength, speed, trained, scaling)}
    options = parser(__doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("--images", type=int, help="for speed: this many in every case, and not the case's own number")
    options.add_argument("--norms", nargs="+", default=list(NORMS), choices=list(NORMS))
    options.add_argument("--effort", default="standard")
    args = options.parse_args()
    warnings.simplefilter("ignore")
    stored = json.loads((args.reference / "autoattack.json").read_text())
    cases = [case | {"threat": NORMS[case["norm"]](case["eps"])} for case in stored if case["model"] in args.models]
    cases = [case for case in cases if case["norm"] in args.norms]
    print(hardware(args.device), end="\n\n")
    parts[args.part](cases, args)


if __name__ == "__main__":
    main()
