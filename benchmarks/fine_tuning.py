"""Adversarial fine-tuning with the default settings, against other learning rates and against training from scratch.

python benchmarks/fine_tuning.py timm:resnet18.a1_in1k cifar10 --eps 4/255

The data is a folder of PNG files, made of a named data set's first 2,000 training and 1,000 test images.
"""

import argparse
import tempfile
from fractions import Fraction
from functools import partial
from pathlib import Path

import timm
import torch
from common import hardware, header, measure, row
from PIL import Image

import unfooled as uf
from unfooled.training.pretrained import trained_weight_size
from unfooled.training.recipes import recipe_for

TRAINING_IMAGES, TEST_IMAGES = 2000, 1000
RUNS = "default", "1/9", "1/3", "3", "scratch"


def write_folder(name: str, folder: Path) -> None:
    data = uf.data.load(name)
    for split_name, split in ("train", data.train[:TRAINING_IMAGES]), ("test", data.test[:TEST_IMAGES]):
        for number, (pixels, label) in enumerate(zip(split.pixels, split.labels.tolist(), strict=True)):
            (path := folder / split_name / str(label) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(path)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("model")
    options.add_argument("data", choices=uf.data.NAMES)
    options.add_argument("--eps", type=Fraction, default="4/255")
    options.add_argument("--size", type=int, default=64)
    options.add_argument("--runs", nargs="+", default=RUNS, help="default, scratch, or a factor for the default rate")
    options.add_argument("--effort", default="quick")
    options.add_argument("--device", default="cpu")
    args = options.parse_args()
    threat = uf.Linf(float(args.eps))
    with tempfile.TemporaryDirectory() as folder:
        write_folder(args.data, Path(folder))
        pretrained = partial(uf.open_model, args.model, classes=uf.data.classes_in(folder))
        data = uf.data.read_splits(folder, net := pretrained(), size=args.size)
    default = recipe_for(net, data, "default", {"objective": threat}, trained_weight_size(net))
    print(hardware(args.device), end="\n\n")
    header("run", "learning rate", "best epoch", "seconds", "clean", "audited", "trusted")
    for name in args.runs:
        net, settings = pretrained(), {"objective": threat}
        if name == "scratch":  # the same steps take the same time
            torch.manual_seed(0)
            new = timm.create_model(args.model.removeprefix("timm:"), num_classes=len(data.classes))
            net.net.load_state_dict(new.state_dict())
            settings = {"objective": default.objective, "epochs": default.epochs}
        elif name != "default":
            settings["learning_rate"] = float(Fraction(name) * default.learning_rate)
        trained = measure(partial(uf.train, net, data, device=args.device, **settings), args.device)
        report, history = uf.audit(net, data.test.pixels, data.test.labels, threat, effort=args.effort), trained.result
        figures = f"{report.clean_accuracy:.1%}", f"{report.robust_accuracy:.1%}", report.trusted
        row(name, f"{history.recipe.learning_rate:.2g}", history.best.number, f"{trained.seconds:.0f}", *figures)


if __name__ == "__main__":
    main()
