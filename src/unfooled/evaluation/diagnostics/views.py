"""Building the view that a `Surrogate` describes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.evaluation.diagnostics.plan import Source, Surrogate
from unfooled.evaluation.subject import Subject
from unfooled.gradients.adaptive import averaged
from unfooled.gradients.float_twin import FloatTwin
from unfooled.gradients.replay import replayed
from unfooled.gradients.soft_activations import softened
from unfooled.gradients.soft_choices import SoftChoices
from unfooled.gradients.stand_ins import with_gradient_of
from unfooled.gradients.tracing import Traced
from unfooled.runtime.devices import without_tf32
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.outputs import scores_of
from unfooled.runtime.seeding import seeded
from unfooled.runtime.view import Classifier, View
from unfooled.threats import Threat

PROBED = 16  # images that probes and fitting use
CHEAP_VIEWS = "cheap_attack_views"  # the method by which a model says that it is costly


@dataclass(frozen=True)
class ViewBuilder:
    """The same surrogate and `images` always give the same view, in any process.

    `info` describes the subject's model, and an averaged view takes so many `draws`.
    """

    subject: Subject
    info: ModelInfo
    images: Tensor
    threat: Threat
    draws: int

    @property
    def model(self) -> nn.Module:
        return self.subject.model

    @property
    def real(self) -> View:
        return replace(self.subject.real, info=self.info)

    def plain(self, surrogate: Surrogate) -> View:
        """The view with its true gradient."""
        via = self.subject.via if surrogate.source is Source.GIVEN else None
        info = self.info.updated(precision=via.info.precision) if via else self.info
        return replace(
            self.real, model=via.model if via else self._function(surrogate), info=info, exact=surrogate.exact
        )

    def for_attacks(self, surrogate: Surrogate, plain: View | None = None) -> View:
        """The view, averaged over draws if need be, and with soft activations. `plain` saves building it again."""
        view = plain or self.plain(surrogate)
        view = replace(view, exact=view.exact and not view.info.random)
        if surrogate.averaged:
            mean = partial(averaged, view.model, self.draws, stacked=view.info.independent_draws)
            view = replace(view, model=mean, copies=self.draws)
        with seeded(0, self.images.device), without_tf32(self.images.device):
            return softened(view, self.images, self._generator())

    def _generator(self) -> torch.Generator:
        return torch.Generator(self.images.device).manual_seed(1)

    def _function(self, surrogate: Surrogate) -> Classifier:
        parts = [self.model.get_submodule(path) for path in surrogate.paths]
        match surrogate.source:
            case Source.OWN:
                return partial(replayed, self.model) if surrogate.traced else self.subject.fast.model
            case Source.OFFERED:
                view = offered_by(parts[0])[surrogate.key]
                return view if parts[0] is self.model else partial(_in_place_of, self.model, parts[0], view)
            case Source.CHEAP:
                return offered_by(self.model, CHEAP_VIEWS)[surrogate.key]
            case Source.TRACED | Source.EARLIER:
                return self._traced(surrogate)
            case Source.PARTS:
                return parts[0] if len(parts) == 1 else partial(_mean_scores, parts)
            case Source.LOGARITHM:
                return partial(_logarithm, self._traced(surrogate) if surrogate.traced else self.subject.fast.model)
            case Source.FLOAT_TWIN:
                return FloatTwin(self.model)
            case Source.SOFTENED:
                return self.soft_choices(surrogate)
            case _:
                return partial(_jittered, self.model, self.threat)

    def soft_choices(self, surrogate: Surrogate) -> SoftChoices:
        """The softened model, after the pass that sets how soft each choice is."""
        soft = SoftChoices(self.model, logarithm=surrogate.logarithm)
        with model_may_fail(), seeded(0, self.images.device):
            replace(self.real, model=soft).scores(self.images[: self.real.batch_size])
        return soft

    def _traced(self, surrogate: Surrogate) -> Traced:
        return Traced(
            self.model, self.subject.stand_ins(self.images[:PROBED]), taps=surrogate.taps, mend=surrogate.mend
        )


def offered_by(module: nn.Module, name: str = "attack_views") -> dict[str, Classifier]:
    """The views from the method `name` of `module`, if it has one."""
    views = method() if callable(method := getattr(module, name, None)) else {}
    if not hasattr(views, "items"):
        raise InputError(f"{name}() must return a dict from names to views, not {type(views).__name__}.")
    return {str(key): view for key, view in views.items()}


def _in_place_of(model: nn.Module, part: nn.Module, view: Classifier, x: Tensor) -> Any:
    """Run `model` with `view` standing in for its `part`. The view may itself call the part."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        restore()
        try:
            return view(*args, **kwargs)
        finally:
            vars(part)["forward"] = stand_in

    def restore() -> None:
        del vars(part)["forward"]
        vars(part).update(own)

    own = {name: value for name, value in vars(part).items() if name == "forward"}
    vars(part)["forward"] = stand_in
    try:
        return model(x)
    finally:
        restore()


def _mean_scores(models: Sequence[Classifier], x: Tensor) -> Tensor:
    return torch.stack([scores_of(model(x.clone()), len(x)) for model in models]).mean(0)


def _logarithm(model: Classifier, x: Tensor) -> Tensor:
    scores = scores_of(model(x), len(x))
    with torch._C.DisableTorchFunction():  # this is no activation, whose slope should be softened
        return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()


def _jittered(model: Classifier, threat: Threat, x: Tensor) -> Tensor:
    """The model's own scores, with the mean gradient of some points nearby: that averages out rapid ripples."""
    if not x.requires_grad:
        return model(x)
    nearby = partial(_shaken, model, threat.scaled(0.5))
    with torch.no_grad():
        scores = scores_of(model(x.clone()), len(x))
    return with_gradient_of(scores, averaged(nearby, 6, x))


def _shaken(model: Classifier, threat: Threat, x: Tensor) -> Any:
    return model(with_gradient_of(threat.sample(x.detach()), x))
