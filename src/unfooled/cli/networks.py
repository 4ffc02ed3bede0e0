"""`demo`, `train` and `predict`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.options import Checkpoint, DataDir, DataName, Device, Json, Seed
from unfooled.errors import InputError
from unfooled.files import claim_folder, write_atomically


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the page and the networks.")] = Path("unfooled-demo"),
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """See a network that looks robust, and the audit that shows it is not."""
    from unfooled.state import pick_device
    from unfooled.studies.demo import run

    device = str(pick_device(device))
    claim_folder(out, "demo")
    result = run(out, seed=seed, device=device)
    options.show(uf.reporting.table(result.rows(), (f"Accuracy at {result.aligned.report.threat}", *result.reports)))
    print(f"{result.headline}\nOpen {out / 'report.html'} to see why.")


def _require_free(path: Path | None, overwrite: bool) -> None:
    if path and path.is_dir():
        raise InputError(f"{path} is a folder. Name the file to write.")
    if path and path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")


def train(
    data: DataName,
    out: Annotated[Path, typer.Option(help="The checkpoint to write, such as net.safetensors.")],
    model: Annotated[str, typer.Option(help="cnn, resnet18, table1-mnist, table1-cifar or attention.")] = "cnn",
    rule: Annotated[
        str | None, typer.Option(help="fa, dfa, sign, sign-init, sign-norm or fa-norm. By default, backpropagation.")
    ] = None,
    width: Annotated[int | None, typer.Option(min=1, help="Channels in the first stage of cnn or resnet18.")] = None,
    glimpses: Annotated[int | None, typer.Option(min=1, help="attention: how many looks it takes (6).")] = None,
    patch: Annotated[int | None, typer.Option(min=1, help="attention: the side of the finest patch (9).")] = None,
    scales: Annotated[int | None, typer.Option(min=1, help="attention: patches in a glimpse (by image size).")] = None,
    rollouts: options.Rollouts = None,
    random_looks: Annotated[
        bool, typer.Option("--random-looks", help="attention: look anywhere, as a control.")
    ] = False,
    preset: Annotated[str, typer.Option(help="default, or paper for the settings of Moskovitz 2018.")] = "default",
    steps: Annotated[int | None, typer.Option(min=1, help="The length of training, in place of --epochs.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="By default, what suits the data and the rule.")] = None,
    batch_size: options.BatchSize = None,
    learning_rate: Annotated[float | None, typer.Option(help="AdamW's peak learning rate.")] = None,
    augment: Annotated[bool, typer.Option(help="Shift, and where it suits the data mirror, the images.")] = True,
    plot: Annotated[Path | None, typer.Option(help="With --rule: a PNG file for the plot of its alignment.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out and --plot if they exist.")] = False,
    data_dir: DataDir = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train a network, and keep the checkpoint that does best on validation images."""
    from unfooled.state import pick_device

    _require_free(out, overwrite)
    _require_free(plot, overwrite)
    if plot and not rule:
        raise InputError("--plot shows how a feedback rule aligns with the true gradient, so it needs --rule.")
    images = uf.data.load(data, data_dir)
    given = {
        "width": width,
        "glimpses": glimpses,
        "patch": patch,
        "scales": scales,
        "rollouts": rollouts,
        "random_looks": random_looks,
    }
    sizes = {name: value for name, value in given.items() if value}
    net = uf.models.build(model, seed=seed, shape=images.shape, classes=len(images.classes), **sizes)
    if rule is not None:
        uf.feedback.convert(net, rule, seed=seed)

    def tell(epoch: "uf.training.Epoch") -> None:
        print(
            f"Epoch {epoch.number}: loss {epoch.loss:.4f}, validation accuracy {epoch.validation_accuracy:.2%}, "
            f"{epoch.seconds:.1f} s",
            flush=True,
        )

    settings: dict[str, Any] = {
        "preset": preset,
        "steps": steps,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    history = uf.train(
        net, images, augment=augment, seed=seed, device=pick_device(device), out=out, on_epoch=tell, **settings
    )
    if plot:
        write_atomically(plot, uf.reporting.alignment_plot(history))
    print(f"Saved epoch {history.best.number} to {out}. Test accuracy: {uf.training.accuracy(net, images.test):.2%}")


def predict(
    checkpoint: Checkpoint,
    images: Annotated[list[Path], typer.Argument(help="Image files. They are cropped and scaled to fit.")],
    as_json: Json = False,
    rollouts: options.Rollouts = None,
    plot: Annotated[
        Path | None, typer.Option(help="attention: a PNG file for the glimpses on the first 8 images.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --plot if it exists.")] = False,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Classify image files."""
    from unfooled.reporting.wording import class_name

    _require_free(plot, overwrite)
    net: Any = options.network(checkpoint, device, rollouts)
    pixels = uf.data.read_images(images, net.shape)
    confidence, classes = uf.predict(net, pixels, seed=seed).softmax(1).max(1)
    if plot:
        write_atomically(plot, uf.reporting.glimpse_paths(net, pixels, seed=seed))
    names = [class_name(getattr(net, "class_names", None), index) for index in classes.tolist()]
    rows = list(zip(map(str, images), names, confidence.tolist(), strict=True))
    if as_json:
        print(json.dumps([dict(zip(("image", "class", "confidence"), row, strict=True)) for row in rows]))
    else:
        for path, name, share in rows:
            print(f"{path}\t{name}\t{share:.1%}")
