"""`train`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import unfooled as uf
from unfooled.cli import options, sources
from unfooled.errors import InputError
from unfooled.runtime.files import write_atomically

MODELS = "cnn, resnet18, table1-mnist, table1-cifar or attention; or one to go on from, as audit takes it."
OBJECTIVES = "With --eps: pgd (the default), trades, free, free-trades or n-fgsm."


def _objective(name: str | None, norm: str, eps: str | None, **settings: Any) -> "uf.training.Adversarial | None":
    if eps is not None:
        kinds, flags = uf.training.OBJECTIVES, {"steps": "attack-steps"}
        return options.configured(
            "objective", name or "pgd", kinds, flags, threat=options.threat(norm, eps), **settings
        )
    if name or any(value is not None for value in settings.values()):
        raise InputError("Adversarial training needs a radius, such as --eps 8/255.")
    return None


def _tell(epoch: "uf.training.Epoch") -> None:
    robust = "" if epoch.robust_accuracy is None else f", {epoch.robust_accuracy:.1%} under PGD"
    accuracies = f"validation accuracy {epoch.validation_accuracy:.2%}{robust}"
    print(f"Epoch {epoch.number}: loss {epoch.loss:.4f}, {accuracies}, {epoch.seconds:.1f} s", flush=True)
    if epoch.collapse:
        print(f"  {epoch.collapse} The best epoch is kept.", flush=True)


def train(
    data: options.DataName,
    out: Annotated[Path, typer.Option(help="The checkpoint to write. The same command resumes an unfinished run.")],
    model: Annotated[str, typer.Option(help=MODELS)] = "cnn",
    rule: Annotated[
        str | None, typer.Option(help="fa, dfa, sign, sign-init, sign-norm or fa-norm. By default, backpropagation.")
    ] = None,
    eps: Annotated[str | None, typer.Option(help="Train for robustness at this radius, such as 8/255.")] = None,
    norm: options.Norm = "linf",
    objective: Annotated[str | None, typer.Option(help=OBJECTIVES)] = None,
    attack_steps: Annotated[int | None, typer.Option(min=1, help="pgd, trades: steps for each example (10).")] = None,
    replays: Annotated[int | None, typer.Option(min=1, help="free, free-trades: passes over each batch (5).")] = None,
    beta: Annotated[float | None, typer.Option(help="trades, free-trades: the weight of robustness (6, 1).")] = None,
    ramp: Annotated[float | None, typer.Option(help="The share of training over which the radius grows (0.3).")] = None,
    average: Annotated[bool | None, typer.Option(help="Keep a running mean of the weights. On with --eps.")] = None,
    smoothed: Annotated[
        bool, typer.Option("--smoothed", help="Train on median-filtered copies too, for the vote.")
    ] = False,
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
    weight_decay: Annotated[float | None, typer.Option(help="AdamW's weight decay.")] = None,
    augment: Annotated[bool, typer.Option(help="Shift, and where it suits the data mirror, the images.")] = True,
    plot: Annotated[Path | None, typer.Option(help="With --rule: a PNG file for the plot of its alignment.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out and --plot, and start afresh.")] = False,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bgr: options.Bgr = False,
    size: options.Size = None,
    classes: options.Classes = None,
    split: options.Split = None,
    label_column: options.LabelColumn = None,
    white_level: options.WhiteLevel = None,
    data_dir: options.DataDir = None,
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """Train a network, and keep the checkpoint that does best on validation images."""
    from unfooled.models.catalogue import require_buildable
    from unfooled.runtime.devices import pick_device
    from unfooled.training.resuming import progress_file

    group, place, unfinished = sources.group(), pick_device(device), progress_file(out)
    options.require_distinct(plot=plot, checkpoint=out, progress=unfinished, model=model, weights=weights, data=data)
    options.require_distinct(out=out, data=data, classes=classes)
    resuming = group.on_main(unfinished.exists) and not overwrite
    group.on_main(lambda: options.require_free(out, overwrite or resuming))
    group.on_main(lambda: options.require_free(plot, overwrite))
    if plot and not rule:
        raise InputError("--plot shows how a feedback rule aligns with the true gradient, so it needs --rule.")
    goal = _objective(objective, norm, eps, steps=attack_steps, replays=replays, beta=beta)
    source = sources.Source(data, data_dir, classes, size, split, label_column, white_level)
    given = {"width": width, "glimpses": glimpses, "patch": patch, "scales": scales, "rollouts": rollouts}
    sizes = {name: value for name, value in (given | {"random_looks": random_looks}).items() if value}
    net: Any
    if model in uf.models.ARCHITECTURES or not (":" in model or Path(model).exists()):
        if weights or mean or std or bgr:
            raise InputError(
                "--weights, --mean, --std and --bgr are for a model of your own. "
                "To go on from a checkpoint, give it as --model."
            )
        require_buildable(model, shape=(1, *(options.sides(size) or (28, 28))), **sizes)  # before any image is read
        images = source.to_learn_from(None, out.parent)
        net = uf.models.build(model, seed=seed, shape=images.shape, classes=len(images.classes), **sizes)
        options.tell(f"Model: a new {model}, with its own normalisation")
    else:
        if sizes:
            raise InputError(
                f"--{next(iter(sizes)).replace('_', '-')} is for a new network, and {model} is built already."
            )
        head = source.class_names() if model.startswith("timm:") and not (weights or classes) else None
        net = sources.network(model, device, weights, mean, std, bgr, seed=seed, classes=head)
        images = source.to_learn_from(net, out.parent)
    if rule is not None:
        uf.feedback.convert(net, rule, seed=seed)
    if group.is_main and resuming:
        print(f"Resuming from {unfinished}")
    if group.is_main and overwrite:
        unfinished.unlink(missing_ok=True)
    with warnings.catch_warnings(action="ignore", category=uf.training.CollapseWarning):
        history = uf.train(
            net,
            images,
            goal,
            preset=preset,
            steps=steps,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            augment=augment,
            average=average,
            ramp=ramp,
            smoothed=smoothed,
            seed=seed,
            device=place,
            out=out,
            distributed=group.size > 1,
            on_epoch=_tell,
        )
    if group.is_main:
        if plot:
            write_atomically(plot, uf.reporting.alignment_plot(history))
        name, held_out = ("Test", images.test) if len(images.test) else ("Validation", images.validation)
        print(f"Saved epoch {history.best.number} to {out}. {name} accuracy: {uf.training.accuracy(net, held_out):.2%}")
