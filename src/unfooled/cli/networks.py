"""`demo`, `train` and `predict`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.options import Checkpoint, DataDir, DataName, Device, Json, Seed
from unfooled.errors import InputError


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the page and the networks.")] = Path("unfooled-demo"),
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """See a network that looks robust, and the audit that shows it is not."""
    from unfooled.files import claim_folder
    from unfooled.state import pick_device
    from unfooled.studies.demo import run

    device = str(pick_device(device))
    claim_folder(out, "demo")
    result = run(out, seed=seed, device=device)
    options.show(uf.reporting.table(result.rows(), (f"Accuracy at {result.aligned.report.threat}", *result.reports)))
    print(f"{result.headline}\nOpen {out / 'report.html'} to see why.")


def train(
    data: DataName,
    out: Annotated[Path, typer.Option(help="The checkpoint to write, such as net.safetensors.")],
    model: Annotated[str, typer.Option(help="cnn, resnet18, table1-mnist or table1-cifar.")] = "cnn",
    rule: Annotated[str | None, typer.Option(help="A feedback rule: fa. By default, backpropagation.")] = None,
    width: Annotated[int | None, typer.Option(min=1, help="Channels in the first stage of cnn or resnet18.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="By default, what suits the data and the rule.")] = None,
    batch_size: options.BatchSize = None,
    learning_rate: Annotated[float | None, typer.Option(help="AdamW's peak learning rate.")] = None,
    augment: Annotated[bool, typer.Option(help="Shift, and where it suits the data mirror, the images.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")] = False,
    data_dir: DataDir = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train a network, and keep the checkpoint that does best on validation images."""
    from unfooled.state import pick_device

    if out.is_dir():
        raise InputError(f"{out} is a folder. --out names the file to write, such as {out / 'net.safetensors'}.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.")
    images = uf.data.load(data, data_dir)
    sizes = {} if width is None else {"width": width}
    net = uf.models.build(model, seed=seed, shape=images.shape, classes=len(images.classes), **sizes)
    if rule is not None:
        uf.feedback.convert(net, rule, seed=seed)

    def tell(epoch: "uf.training.Epoch") -> None:
        print(
            f"Epoch {epoch.number}: loss {epoch.loss:.4f}, validation accuracy {epoch.validation_accuracy:.2%}, "
            f"{epoch.seconds:.1f} s",
            flush=True,
        )

    settings: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    history = uf.train(
        net, images, augment=augment, seed=seed, device=pick_device(device), out=out, on_epoch=tell, **settings
    )
    print(f"Saved epoch {history.best.number} to {out}. Test accuracy: {uf.training.accuracy(net, images.test):.2%}")


def predict(
    checkpoint: Checkpoint,
    images: Annotated[list[Path], typer.Argument(help="Image files. They are cropped and scaled to fit.")],
    as_json: Json = False,
    device: Device = None,
) -> None:
    """Classify image files."""
    from unfooled.reporting.wording import class_name

    net: Any = options.network(checkpoint, device)
    confidence, classes = uf.predict(net, uf.data.read_images(images, net.shape)).softmax(1).max(1)
    names = [class_name(getattr(net, "class_names", None), index) for index in classes.tolist()]
    rows = list(zip(map(str, images), names, confidence.tolist(), strict=True))
    if as_json:
        print(json.dumps([dict(zip(("image", "class", "confidence"), row, strict=True)) for row in rows]))
    else:
        for path, name, share in rows:
            print(f"{path}\t{name}\t{share:.1%}")
