"""The audit against AutoAttack, on the zoo and the reference models.

python benchmarks/audit.py strength    survivors of 300 images for three seeds, against AutoAttack's record
python benchmarks/audit.py speed       time and passes on 1,000 images
python benchmarks/audit.py scaling     time and memory, from 1,000 to 10,000 images

AutoAttack is run wherever autoattack.jsonl has no record of the case or, for speed, none from this hardware.
"""

import argparse
import time
import warnings
from functools import partial
from statistics import geometric_mean

import cases
import rival_record
from common import clock, hardware, header, measure, row

import unfooled as uf


def strength(args: argparse.Namespace) -> None:
    count, totals = args.images or 300, {}
    header("group", "model", "threat", "clean", "AutoAttack leaves", "the audit leaves, by seed", "trusted")
    for case in cases.chosen(args):
        record = rival_record.stored(case, count) or rival_record.run(case, count, args.device)
        inputs, theirs = case.load(count, args.device), len(rival_record.survivors(record, count))
        reports = [uf.audit(*inputs, case.threat, effort=args.effort, seed=seed) for seed in range(args.seeds)]
        ours, trusted = [int(report.robust.sum()) for report in reports], sum(report.trusted for report in reports)
        totals.setdefault(case.group, []).append([theirs, *ours])
        left = theirs, ", ".join(map(str, ours))
        row(
            case.group, f"`{case.model}`", case.threat, int(reports[0].clean.sum()), *left, f"{trusted} of {args.seeds}"
        )
    for group, counts in totals.items():
        theirs, *ours = map(sum, zip(*counts, strict=True))
        row(group, "all", "", "", theirs, ", ".join(map(str, ours)), "")


def speed(args: argparse.Namespace) -> None:
    count, ratios, now = args.images or 1000, [], clock(args.device)
    header("model", "threat", "survivors (AutoAttack, audit)", "seconds", "× faster", "× fewer passes")
    for case in cases.chosen(args):
        record = rival_record.stored(case, count)
        if args.rerun or not record or (record["images"], record["hardware"]) != (count, hardware(args.device)):
            record = rival_record.run(case, count, args.device)
        model, x, y = case.load(count, args.device)
        uf.audit(model, x[:2], y[:2], case.threat, effort="quick")  # PyTorch loads some modules on their first use
        began = now()
        report = uf.audit(model, x, y, case.threat, effort=args.effort)
        ours, theirs = now() - began, record["cpu_seconds" if now is time.process_time else "seconds"]
        ratios.append((theirs / ours, record["passes"] / (report.forward_passes + report.backward_passes)))
        left = f"{len(rival_record.survivors(record, count))}, {int(report.robust.sum())}"
        row(f"`{case.model}`", case.threat, left, f"{theirs:.0f}, {ours:.1f}", *(f"{r:.0f}" for r in ratios[-1]))
    row("geometric mean", "", "", "", *(f"{geometric_mean(column):.0f}" for column in zip(*ratios, strict=True)))


def scaling(args: argparse.Namespace) -> None:
    header("model", "threat", "× time", "more memory, MB", "more examples, MB")
    for case in cases.chosen(args):
        model, x, y = case.load(10_000, args.device)
        runs = (partial(uf.audit, model, x[:count], y[:count], case.threat) for count in (1000, 10_000))
        few, many = (measure(run, args.device, at_least=3) for run in runs)
        growth = f"{many.seconds / few.seconds:.1f}", f"{many.megabytes - few.megabytes:.0f}"
        row(f"`{case.model}`", case.threat, *growth, f"{x[1000:].nbytes / 2**20:.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (strength, speed, scaling)}
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("part", choices=parts)
    options.add_argument("--images", type=int)
    options.add_argument("--seeds", type=int, default=3, help="for strength")
    options.add_argument("--rerun", action="store_true", help="for speed: run AutoAttack even if it has a record")
    options.add_argument("--effort", default="standard")
    cases.add_options(options)
    args = options.parse_args()
    warnings.simplefilter("ignore")
    print(hardware(args.device), end="\n\n")
    parts[args.part](args)


if __name__ == "__main__":
    main()
