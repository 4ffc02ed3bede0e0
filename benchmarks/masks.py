"""Audit each fake defence, beside the truth and what PGD and AutoAttack say.

    python benchmarks/masks.py

The truth is the bare network's audit where a defence changes no decision, and otherwise an adaptive attack's figure.
"""

import warnings
from collections.abc import Callable

import torch
from common import hardware, parser, reference_case
from fakes import FAKES
from torch import Tensor, nn

import unfooled as uf

DRAWS = 32


def right(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Per image, the share of fresh draws that are right."""
    return torch.stack([uf.predict(model, x).argmax(1) == y for _ in range(DRAWS)]).float().mean(0)


def adaptive(model: nn.Module, view: nn.Module, x: Tensor, y: Tensor, threat: uf.Threat, random: bool) -> float:
    if random:
        attack = uf.attacks.APGD(steps=40, loss="margin", early_stop=False)
        return float(right(model, attack(model, x, y, threat, via=uf.attacks.EOT(view, 16)).examples, y).mean())
    broken = torch.zeros_like(y, dtype=torch.bool)
    for loss in "ce", "margin":
        broken |= uf.attacks.APGD(loss=loss, restarts=2)(model, x, y, threat, via=view).success
    return 1 - float(broken.float().mean())


def peer(attack: Callable[[], Tensor], model: nn.Module, x: Tensor, y: Tensor, random: bool) -> str:
    try:
        examples = attack().detach()
    except RuntimeError, ValueError, AttributeError, AssertionError:
        return "crashes"
    usable = examples.flatten(1).isfinite().all(1).view(-1, 1, 1, 1)
    survivors = right(model, torch.where(usable, examples, x).clamp(0, 1), y)
    return f"{100 * float((survivors if random else survivors * right(model, x, y)).mean()):.1f}"


def peers(model: nn.Module, x: Tensor, y: Tensor, threat: uf.Threat, random: bool) -> list[str]:
    import torchattacks
    from pyautoattack import AutoAttack

    pgd = torchattacks.PGD(model, eps=threat.eps, alpha=threat.eps / 16, steps=40)
    auto = AutoAttack(model, norm="Linf", eps=threat.eps, seed=0, device=x.device)
    runs = lambda: pgd(x, y), lambda: auto.run_standard_evaluation(x, y)[0]
    return [peer(run, model, x, y, random) for run in runs]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--images", type=int, default=200)
    options.add_argument("--no-peers", action="store_true")
    options.add_argument("--fakes", nargs="+", default=list(FAKES), choices=list(FAKES), metavar="NAME")
    args = options.parse_args()
    warnings.simplefilter("ignore")
    print(f"{hardware(args.device)}; {args.images} images\n")
    print("| fake defence | on | clean | PGD | AutoAttack | audit | truth | findings |\n|" + " --- |" * 8)
    for name in args.fakes:
        fake = FAKES[name]
        net, x, y = reference_case(args.reference, fake.model, args.images, args.device)
        model, random = fake.build(net), fake.code == "random"
        threat = uf.Linf(0.3 if fake.model.startswith("mnist") else 2 / 255)
        torch.manual_seed(0)
        report = uf.audit(model, x, y, threat)
        if fake.adaptive:
            truth = f"{100 * adaptive(model, fake.adaptive(net), x, y, threat, random):.1f} (adaptive)"
        else:
            truth = f"{100 * uf.audit(net, x, y, threat, effort='thorough').robust_accuracy:.1f}"
        named = any(finding.code == fake.code and fake.cause in finding.message for finding in report.findings)
        codes = ", ".join(finding.code for finding in report.findings)
        codes += ("" if named else " (cause not named)") + ("" if report.trusted else " (not trusted)")
        others = ["", ""] if args.no_peers else peers(model, x, y, threat, random)
        figures = f"{100 * report.clean_accuracy:.1f}", *others, f"{100 * report.robust_accuracy:.1f}", truth
        print("|", " | ".join([name, fake.model.split("_")[0].upper(), *figures, codes]), "|", flush=True)


if __name__ == "__main__":
    main()
