"""The `train` command."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.attacker import ThreatOptions
from unfooled.cli.sources import DataOptions, ModelOptions, process_group
from unfooled.errors import InputError
from unfooled.runtime.files import write_atomically

MODELS = "cnn, resnet18, table1-mnist, table1-cifar or attention; or a model to train further, as audit takes it."
OBJECTIVES = "With --eps: pgd (default), trades, free, free-trades, n-fgsm."
RULES = "fa, dfa, sign, sign-init, sign-norm or fa-norm. By default, backpropagation."
AUDITED_IMAGES = 300  # before and after adversarial training


@dataclass(frozen=True)
class ArchitectureOptions:
    """The settings of a new network, as `uf.models.build` takes them."""

    width: Annotated[int | None, Option(min=1, help="Channels in the first stage of cnn or resnet18.")] = None
    glimpses: Annotated[int | None, Option(min=1, help="attention: how many glimpses it takes (6).")] = None
    patch: Annotated[int | None, Option(min=1, help="attention: the side of the finest patch (9).")] = None
    scales: Annotated[int | None, Option(min=1, help="attention: patches in a glimpse (by image size).")] = None
    rollouts: options.Rollouts = None
    random_looks: Annotated[bool, Option("--random-looks", help="attention: glimpse at random, as a control.")] = False


@dataclass(frozen=True)
class RecipeOptions:
    """The options that `uf.train` takes as they are."""

    preset: Annotated[str, Option(help="default, or paper for the settings of Moskovitz 2018.")] = "default"
    steps: Annotated[int | None, Option(min=1, help="The length of training, in place of --epochs.")] = None
    epochs: Annotated[int | None, Option(min=1, help="By default, what suits the network and the data.")] = None
    batch_size: options.BatchSize = None
    learning_rate: Annotated[
        float | None, Option(help="AdamW's peak learning rate. By default it suits the weights.")
    ] = None
    weight_decay: Annotated[float | None, Option(help="AdamW's weight decay.")] = None
    augment: Annotated[bool, Option(help="Shift, and where it suits the data mirror, the images.")] = True
    ramp: Annotated[float | None, Option(help="The share of training over which the radius grows (0.3).")] = None
    average: Annotated[bool | None, Option(help="Keep a running mean of the weights. On with --eps.")] = None
    smoothed: Annotated[bool, Option("--smoothed", help="Train on median-filtered copies too, for the vote.")] = False
    seed: options.Seed = 0


def _objective(name: str | None, attacker: ThreatOptions, **settings: Any) -> Any:
    """The objective or, if only a threat is given, that threat, for which `uf.train` chooses the attack."""
    chosen = name or any(value is not None for value in settings.values())
    if attacker.eps:
        kinds, flags, threat = uf.training.OBJECTIVES, {"steps": "attack-steps"}, attacker.threats()
        objective = options.configured("objective", name or "pgd", kinds, flags, threat=threat, **settings)
        return objective if chosen else objective.threat
    if chosen or attacker.mask:
        raise InputError("Adversarial training needs a radius, such as --eps 8/255.")
    return None


def _tell(epoch: uf.training.Epoch) -> None:
    print(uf.reporting.wording.epoch(epoch), flush=True)


def _announce(history: uf.training.History) -> None:
    options.tell(uf.reporting.wording.training_plan(history.recipe, history.weight_size is not None))


def _audited(net: Any, images: uf.data.Split, goal: Any, seed: int) -> uf.Report:
    threat = goal if isinstance(goal, uf.Threat) else goal.threat
    return uf.audit(net, images.pixels, images.labels, threat, effort="quick", seed=seed, progress=True)


def train(
    architecture: ArchitectureOptions,
    recipe: RecipeOptions,
    loading: ModelOptions,
    source: DataOptions,
    attacker: ThreatOptions,
    out: Annotated[Path, Option(help="The checkpoint to write. The same command resumes an unfinished run.")],
    model: Annotated[str, Option(help=MODELS)] = "cnn",
    rule: Annotated[str | None, Option(help=RULES)] = None,
    objective: Annotated[str | None, Option(help=OBJECTIVES)] = None,
    attack_steps: Annotated[int | None, Option(min=1, help="pgd, trades: steps for each example.")] = None,
    sigma: options.Sigma = None,
    replays: Annotated[int | None, Option(min=1, help="free, free-trades: passes over each batch (5).")] = None,
    beta: Annotated[float | None, Option(help="trades, free-trades: the weight of robustness (6, 1).")] = None,
    plot: Annotated[Path | None, Option(help="With --rule: a PNG file for the plot of its alignment.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a network, against attacks if --eps is given, and keep the checkpoint that validates best."""
    from unfooled.models.catalogue import require_buildable
    from unfooled.runtime.devices import pick_device
    from unfooled.training.resuming import progress_file

    group, device, unfinished, seed = process_group(), pick_device(loading.device), progress_file(out), recipe.seed
    inputs = {"model": model, "weights": loading.weights, "data": source.data}
    options.require_distinct(plot=plot, checkpoint=out, progress=unfinished, **inputs)
    options.require_distinct(out=out, data=source.data, classes=source.classes)
    resuming = group.on_main(unfinished.exists) and not overwrite
    group.on_main(lambda: options.require_free(out, overwrite or resuming))
    group.on_main(lambda: options.require_free(plot, overwrite))
    if plot and not rule:
        raise InputError("--plot shows how a feedback rule aligns with the true gradient, so it needs --rule.")
    goal = _objective(objective, attacker, steps=attack_steps, replays=replays, beta=beta)
    new_head = model.startswith(("timm:", "hf:")) and not (loading.weights or source.classes)
    sizes = {name: value for name, value in vars(architecture).items() if value}
    if model in uf.models.ARCHITECTURES or not (":" in model or Path(model).exists()):
        if loading.any_given:
            advice = "To train a checkpoint further, give it as --model."
            raise InputError(f"--weights, --mean, --std and --bgr are for a model of your own. {advice}")
        require_buildable(model, shape=(1, *(options.sides(source.size) or (28, 28))), **sizes)  # before any reading
        data = source.all_splits(None, out.parent)
        net = uf.models.build(model, seed=seed, shape=data.shape, classes=len(data.classes), **sizes)
        options.tell(f"Model: a new {model}, with its own normalisation")
    elif sizes:
        raise InputError(f"--{next(iter(sizes)).replace('_', '-')} is for a new network, and {model} is built already.")
    else:
        net = loading.open(model, seed=seed, classes=source.class_names() if new_head else None)
        data = source.all_splits(net, out.parent)
    if rule is not None:
        uf.feedback.convert(net, rule, seed=seed)
    net = options.smoothed(net, sigma)
    name, held_out = ("Test", data.test) if len(data.test) else ("Validation", data.validation)
    audited, reports = held_out.spread(AUDITED_IMAGES), {}
    if goal and group.is_main and model not in uf.models.ARCHITECTURES:
        reports["before, with a new head" if new_head else "before"] = _audited(net, audited, goal, seed)
    if group.is_main and resuming:
        print(f"Resuming from {unfinished}")
    if group.is_main and overwrite:
        unfinished.unlink(missing_ok=True)
    calls: dict[str, Any] = {"on_start": _announce, "on_epoch": _tell, "distributed": group.size > 1}
    with warnings.catch_warnings(action="ignore", category=uf.training.CollapseWarning):  # `_tell` prints it
        history = uf.train(net, data, goal, **vars(recipe), device=device, out=out, **calls)
    if group.is_main:
        if plot:
            write_atomically(plot, uf.reporting.alignment_plot(history))
        print(f"Saved epoch {history.best.number} to {out}. {name} accuracy: {uf.training.accuracy(net, held_out):.2%}")
        if goal:
            rows = uf.reporting.wording.before_and_after(reports | {"after": _audited(net, audited, goal, seed)})
            options.show(uf.reporting.table(rows, (f"{len(audited):,} {name.lower()} images", "Clean", "Quick audit")))
