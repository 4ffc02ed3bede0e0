"""A robustly trained checkpoint: the audit on 1,000 test images, and pyautoattack on the first 100.

python benchmarks/robust.py mnist.safetensors mnist 0.3
"""

import argparse
import warnings
from fractions import Fraction

from common import header, row
from pyautoattack import AutoAttack

import unfooled as uf


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    for name in "checkpoint", "data", "eps":
        options.add_argument(name)
    options.add_argument("--device", default="cpu")
    args = options.parse_args()
    warnings.simplefilter("ignore")
    net, eps = uf.load(args.checkpoint).to(args.device), float(Fraction(args.eps))
    test = uf.data.load(args.data).test.to(args.device)
    report = uf.audit(net, test.pixels[:1000], test.labels[:1000], uf.Linf(eps))
    x, y = test[:100].images, test[:100].labels
    examples = AutoAttack(net, norm="Linf", eps=eps, seed=0, device=x.device).run_standard_evaluation(x, y)[0]
    left = int((uf.predict(net, examples.clamp(0, 1)).argmax(1) == y).sum())
    header("clean, all", "clean, 1,000", "audited, 1,000", "trusted", "of the first 100 (audit, AutoAttack)")
    shares = uf.training.accuracy(net, test), report.clean_accuracy, report.robust_accuracy
    row(*(f"{share:.2%}" for share in shares), report.trusted, f"{int(report.robust[:100].sum())}, {left}")


if __name__ == "__main__":
    main()
