"""Set each random attack beside its authors' implementation, over several seeds, and test for a difference either way.

    python benchmarks/seeds.py --models mnist_cnn_a_adv cifar_resnet2b

Madry's PGD is in TensorFlow, so its stand-in is torchattacks'.
"""

import warnings

import torch
from attacks import RADII, run_rival, threats
from common import hardware, header, parser, reference_case, row
from rivals import OURS, rivals
from scipy import stats
from torch import Tensor, nn

import unfooled as uf

AUTHORS = {"pgd": "torchattacks", "apgd": "pyautoattack", "apgd-t": "pyautoattack", "square": "pyautoattack"}


def survives(model: nn.Module, x: Tensor, y: Tensor, examples: Tensor) -> Tensor:
    return (uf.predict(model, x).argmax(1) == y) & (uf.predict(model, examples.clamp(0, 1)).argmax(1) == y)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--images", type=int, default=200)
    options.add_argument("--seeds", type=int, default=4)
    args = options.parse_args()
    warnings.simplefilter("ignore")
    print(hardware(args.device), end="\n\n")
    header("model", "attack", "threat", "we leave, by seed", "the authors leave", "p, paired over images")
    for model_name in args.models:
        model, x, y = reference_case(args.reference, model_name, args.images, args.device)
        for name, author in AUTHORS.items():
            for threat in threats(name, ["linf", "l2"], lambda kind, model=model_name: RADII[model][kind.norm]):
                ours, theirs = [], []
                for seed in range(args.seeds):
                    torch.manual_seed(seed)
                    ours.append(survives(model, x, y, OURS[name](model, x, y, threat, seed=seed).examples))
                    theirs.append(survives(model, x, y, run_rival(rivals(name, threat, seed)[author], model, x, y)[0]))
                both = torch.stack(ours).double(), torch.stack(theirs).double()
                shares = [each.mean(0).cpu() for each in both]
                p = 1.0 if torch.equal(*shares) else stats.ttest_rel(*shares).pvalue
                counts = (", ".join(f"{count:.0f}" for count in each.sum(1)) for each in both)
                row(f"`{model_name}`", name, threat, *counts, f"{p:.2f}")


if __name__ == "__main__":
    main()
