"""Every command and public function, on a small input and on one ten times as large.

python benchmarks/interfaces.py            all of them
python benchmarks/interfaces.py read       those whose name has this in it
"""

import argparse
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import hardware, header, measure, row
from PIL import Image

import unfooled as uf
from unfooled.attacks import natural

THREAT, SMALL = uf.Linf(0.1), 200
FRESH = (f"out{number}" for number in count())


def write_data(split: uf.data.Split, name: str) -> list[str]:
    paths, cells = [], []
    for number, (image, label) in enumerate(zip(split.pixels, split.labels.tolist(), strict=True)):
        Path(name, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(buffer := io.BytesIO(), "PNG")
        Path(path := f"{name}/{label}/{number}.png").write_bytes(buffer.getvalue())
        paths.append(path)
        cells.append({"bytes": buffer.getvalue()})
    Path(f"{name}.csv").write_text("".join(f"{path},{path.split('/')[1]}\n" for path in paths))
    np.savez_compressed(f"{name}.npz", images=split.pixels, labels=split.labels)
    pq.write_table(pa.table({"image": cells, "label": split.labels.tolist()}), f"{name}.parquet")
    return paths


def command(line: str) -> Callable[[], Any]:
    def run() -> None:
        words = line.replace("OUT", next(FRESH)).split()
        subprocess.run([sys.executable, "-m", "unfooled", *words], check=True, stdout=subprocess.DEVNULL)

    return run


def cases(digits: uf.data.Data, size: int) -> dict[str, Callable[[], Any]]:
    """`size` images each, or a fixed share of that for what costs far more."""
    net, split, name, few = uf.load("net"), digits.train[:size], f"data{size}", size // 50
    x, y, paths = split.images, split.labels, write_data(split, name)
    data, report = replace(digits, train=split, validation=digits.validation[: size // 10]), uf.audit(net, x, y, THREAT)
    report.save(saved := f"report{size}")
    result, aligned = uf.attacks.FGSM()(net, x, y, THREAT), uf.feedback.convert(uf.load("net"))
    vote = uf.defenses.KernelVote(net, digits.train.pixels, digits.train.labels)
    wide = uf.models.build("cnn", width=size // 10)
    uf.save(wide, f"wide{size}")
    found: dict[str, Callable[[], Any]] = {
        "uf.audit": partial(uf.audit, net, x, y, THREAT),
        "uf.audit, out=": lambda: uf.audit(net, x, y, THREAT, out=next(FRESH)),
        "Report.save": partial(report.save, saved),
        "Report.load": lambda: uf.Report.load(saved).examples,
        "uf.compare": partial(uf.compare, report, report),
        "audit_page": partial(uf.reporting.audit_page, report),
        "attack_page": partial(uf.reporting.attack_page, "", result, THREAT, x, y, y),
        "comparison_page": partial(uf.reporting.comparison_page, uf.compare(report, report), ["a", "b"]),
        "uf.predict": partial(uf.predict, net, x),
        "uf.save": partial(uf.save, wide, f"wide{size}"),
        "uf.load, uf.open_model": partial(uf.open_model, f"wide{size}"),
        "models.build, feedback.convert": lambda: uf.feedback.convert(uf.models.build("cnn", width=size // 10)),
        "feedback.alignment": partial(uf.feedback.alignment, aligned, x, y),
        "uf.train": lambda: uf.train(uf.load("net"), data, epochs=1),
        "natural.sweep": partial(natural.sweep, net, x, y, "rotation"),
        "natural.worst_case": partial(natural.worst_case, net, x, y),
        "export_png": lambda: uf.attacks.export_png(net, x, y, result.examples, THREAT, next(FRESH)),
        "KernelVote, built": partial(uf.defenses.KernelVote, net, x, y, samples=few),
        "KernelVote": partial(uf.predict, vote, x[: size // 10]),
        "KernelVote.explain": lambda: [vote.explain(image) for image in x[:few]],
        "uf.defend": partial(uf.defend, net, digits, THREAT, images=few // 2),
        "data.read_files": partial(uf.data.read_files, paths, net),
        "data.read_splits": partial(uf.data.read_splits, name),
    }
    for suffix in "", ".csv", ".npz", ".parquet":
        found[f"data.read, {suffix or 'folder'}"] = lambda suffix=suffix: uf.data.read(name + suffix, net).split()
    for kind in uf.attacks.ATTACKS.values():
        attack = kind(**({"steps": 200} if kind.name in ("square", "boundary") else {}))
        found[kind.__name__] = partial(
            attack, net, x[: size // 10], y[: size // 10], uf.L2(None if kind.smallest else 1)
        )
    for kind in uf.training.OBJECTIVES.values():
        found[kind.__name__] = lambda kind=kind: uf.train(uf.load("net"), data, kind(THREAT), epochs=1)
    for kind in list(uf.defenses.DEFENSES.values())[1:]:
        found[kind.__name__] = partial(uf.predict, kind(net), x)
    return found | {
        "unfooled audit": command(f"audit net --data {name} --eps 0.1 --out OUT"),
        "unfooled attack": command(f"attack net --data {name} --eps 0.1 --out OUT"),
        "unfooled compare": command(f"compare {saved} {saved} --out OUT"),
        "unfooled train": command(f"train --data {name} --epochs 2 --out OUT"),
        "unfooled predict": command(f"predict net {' '.join(paths)}"),
        "unfooled defend": command(
            f"defend net --data mnist-5k --validation {few // 2} --limit {few // 2} --effort quick --out OUT"
        ),
    }


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("only", nargs="?", default="")
    only, digits = options.parse_args().only, uf.data.load("mnist-5k")
    print(hardware("cpu"), end="\n\n")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        uf.train(uf.models.build("cnn", width=8), digits, epochs=4, out="net")
        small, large = cases(digits, SMALL), cases(digits, 10 * SMALL)
        header("what", "small, s", "tenfold, s", "× time")
        for name in (name for name in small if only in name):
            few, many = (measure(each[name], "cpu", at_least=0.2).seconds for each in (small, large))
            row(name, f"{few:.3g}", f"{many:.3g}", f"{many / few:.1f}")


if __name__ == "__main__":
    main()
