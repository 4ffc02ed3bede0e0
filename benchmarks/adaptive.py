"""The audit of a trained feedback or attention network, beside an adaptive attack that is written for it.

python benchmarks/adaptive.py net.safetensors --eps 0.1
"""

import argparse

import torch
from masks import adaptive
from torch import Tensor, nn

import unfooled as uf


class Steered(nn.Module):
    """One rollout with glimpses that slide, so that the gradient reaches the choice of locations too."""

    def __init__(self, net: uf.models.RecurrentAttention) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net.look(x, smooth=True).logits[:, 0]


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("checkpoint")
    options.add_argument("--data", default="mnist")
    options.add_argument("--eps", type=float, required=True)
    options.add_argument("--images", type=int, default=100)
    options.add_argument("--device", default="cpu")
    args = options.parse_args()
    net, test = uf.load(args.checkpoint).to(args.device), uf.data.load(args.data).test[: args.images].to(args.device)
    threat, random = uf.Linf(args.eps), isinstance(net, uf.models.RecurrentAttention)
    torch.manual_seed(0)
    report = uf.audit(net, test.images, test.labels, threat)
    # In eval mode a feedback network gives its true gradient, so it is its own adaptive view.
    theirs = adaptive(net, Steered(net) if random else net, test.images, test.labels, threat, random)
    print(f"clean {report.clean_accuracy:.1%}, audit {report.robust_accuracy:.1%}, adaptive attack {theirs:.1%}")
    print(
        f"findings: {[finding.code for finding in report.findings]}, trusted: {report.trusted}, {report.seconds:.0f} s"
    )
