"""The audit of networks that can only be queried, beside its white-box audit of the same networks.

python benchmarks/black_box.py --groups held-out --norms linf
"""

import argparse
import warnings

import cases
import pipelines
from common import hardware, header, row

import unfooled as uf

DECISION_QUERIES = 10_000

if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--images", type=int, default=100)
    cases.add_options(options)
    args = options.parse_args()
    warnings.simplefilter("ignore")
    print(hardware(args.device), end="\n\n")
    header("model", "threat", "clean", "with gradients", "from scores", "from decisions", "seconds")
    for case in cases.chosen(args):
        net, x, y = case.load(args.images, args.device)
        white = uf.audit(net, x, y, case.threat)
        scores = uf.audit(pipelines.outside_scores([net])[0], x, y, case.threat)
        decisions = uf.audit(pipelines.outside_decisions([net])[0], x, y, case.threat, queries=DECISION_QUERIES)
        reports = white, scores, decisions
        figures = (f"{100 * share:.0f}" for share in (white.clean_accuracy, *(r.robust_accuracy for r in reports)))
        row(f"`{case.model}`", case.threat, *figures, ", ".join(f"{each.seconds:.0f}" for each in reports))
