"""Audit one network in each form in which it may be deployed, beside the plain network.

python benchmarks/deployed.py --models cifar_resnet2b
python benchmarks/deployed.py --models resnet18.a1_in1k --images 8 --only ONNX
"""

import logging
import tempfile
import time
import warnings
from pathlib import Path

import cases
import forms
import large
import torch
from common import MODELS, hardware, header, parser, row

import unfooled as uf


def main() -> None:
    small = {case.model: case for case in reversed(cases.CASES) if case.group != "large"}  # each model's case in L∞
    options = parser(__doc__, (*(name for name in small if name not in MODELS), *large.TIMM))
    options.add_argument("--images", type=int, default=200)
    options.add_argument("--effort", default="standard")
    options.add_argument("--only", nargs="+", default=[""], help="the forms whose names hold one of these")
    options.set_defaults(models=["cifar_resnet2b", "fashion_transformer_relu"])
    args = options.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(hardware(args.device), end="\n\n")
    header("model", "form", "clean", "robust", "trusted", "findings", "× the plain network's time")
    for name in args.models:
        if name in small:
            (net, x, y), threat = small[name].load(args.images, args.device), small[name].threat
        else:
            net, x, y = large.load(name, args.images, args.device)
            threat = uf.Linf(large.radius(name, uf.Linf, net, x, y))
        if name in small:
            uf.audit(net, x[:2], y[:2], threat, effort="quick")  # PyTorch loads some modules on their first use
        every, seconds = forms.IN_PYTORCH | forms.AS_ONNX | forms.QUANTISED, []
        chosen = {key: form for key, form in every.items() if any(part in key for part in args.only)}
        for key, form in {"plain": lambda net, *_: net, **chosen}.items():
            with tempfile.TemporaryDirectory() as folder:
                try:
                    model, began = form(net, x, Path(folder)), time.process_time()
                except torch.onnx.errors.UnsupportedOperatorError:
                    row(f"`{name}`", key, "", "", "", "PyTorch can't export it so", "")
                    continue
                report = uf.audit(model, x, y, threat, effort=args.effort)
            seconds.append(time.process_time() - began)
            figures = (f"{100 * share:.1f}" for share in (report.clean_accuracy, report.robust_accuracy))
            findings = ", ".join(f"`{each.code}`" for each in report.findings)
            row(
                f"`{name}`",
                key,
                *figures,
                "yes" if report.trusted else "no",
                findings,
                f"{seconds[-1] / seconds[0]:.1f}",
            )


if __name__ == "__main__":
    main()
