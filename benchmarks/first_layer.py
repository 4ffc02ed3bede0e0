"""What the faster backward pass of the first convolution is worth: the time of a gradient without it, and with it.

The timm networks need timm. They are untrained, which does not change their speed.
"""

from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import torch
from common import hardware, header, measure, parser, reference_case, row

import unfooled as uf
from unfooled.gradients.losses import margin_loss
from unfooled.runtime.first_layer import FirstConv
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.view import View


def networks(args):
    for name in args.models:
        yield name, *reference_case(args.reference, name, 256)[:2]
    yield "ResNet-18 for CIFAR-10", uf.models.build("resnet18").eval(), torch.rand(32, 3, 32, 32)
    if find_spec("timm"):
        import timm

        for name in "resnet18", "resnet50", "convnext_atto":
            yield f"timm:{name}", timm.create_model(name).eval(), torch.rand(8, 3, 224, 224)


def main() -> None:
    args = parser(__doc__).parse_args()
    print(hardware("cpu"), end="\n\n")
    header("network", "× time without it")
    for name, model, x in networks(args):
        with patch.object(FirstConv, "suits", return_value=False):
            without = optimized(View.of(model, x), x)
        views, labels = (without, optimized(View.of(model, x), x)), torch.zeros(len(x), dtype=torch.long)
        slow, fast = (measure(partial(v.gradient, x, margin_loss, labels), "cpu", at_least=3).seconds for v in views)
        row(name, f"{slow / fast:.2f}")


if __name__ == "__main__":
    main()
