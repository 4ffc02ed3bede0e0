"""The kernel vote of Dean and Sarkar 2022: transformed copies of an image may overrule the network's answer."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unfooled.data.splits import spaced
from unfooled.defenses import counting, vote_views
from unfooled.defenses.baselines import median
from unfooled.defenses.layers import layer_names, stages
from unfooled.defenses.matching import Matcher, Matrices, Transformation, isolated
from unfooled.defenses.samples import choose_samples
from unfooled.errors import InputError, require_count
from unfooled.models import Wrapper
from unfooled.runtime.devices import place
from unfooled.runtime.inputs import as_images
from unfooled.runtime.outputs import scores_of
from unfooled.runtime.seeding import derive_seed, seeded_torch
from unfooled.threats.geometry import uniform_noise

CACHE_BYTES = 2**29  # the samples' kernel matrices are cached if they fit in this, and else computed when needed
NOISE_VALUES = 2**24  # the most values of noise that are drawn at a time
CHECKED_SAMPLES = 8  # the optimised copy of the network must give the same results on so many


@dataclass(frozen=True)
class Draws:
    """All the random choices in a kernel vote on a batch of images. `KernelVote.draw` makes them.

    Attributes:
        samples: For each image and copy, the index of the sample that the copy is moved toward.
        noise: For each image and copy, an image of noise in [-1, 1]. The copy starts with `c2` times this added.
    """

    samples: Tensor
    noise: Tensor


@dataclass(frozen=True)
class Explanation:
    """The details of the kernel vote on one image.

    Attributes:
        image: The image.
        smoothed: The image after the median filter.
        samples: For each copy, the training image that it was moved toward.
        copies: The transformed copies.
        ballots: The network's label for each copy.
        bare_answer: The network's label for the image, without the defence.
        answer: The label that the vote gives.
        quorum: How many copies had to agree to overrule the network.
        class_names: The network's class names, or None if it has none.
        sample_classes: The class of each sample.
    """

    image: Tensor
    smoothed: Tensor
    samples: Tensor
    copies: Tensor
    ballots: Tensor
    bare_answer: int
    answer: int
    quorum: int
    class_names: Sequence[str] | None
    sample_classes: Tensor


class KernelVote(Wrapper):
    """The defence of Dean and Sarkar 2022, in which transformed copies of an image may overrule the network.

    The image is smoothed by a median filter, and copied once for each class, or for each of the `candidates`. RMSprop
    moves each copy so that its kernel matrices approach those of a sample, which is a stored training image of that
    class. If V holds a layer's output with a row for each channel, the kernel matrix is (V Vᵀ + `e`) ** `d`, element by
    element.

    A call returns the network's own logits. If at least `quorum` copies agree on a label other than the network's, that
    label's logit is raised above the rest. Each call draws new samples and starting points.

    Args:
        net: The network to defend. It is not copied.
        images: Training images to take the samples from: a tensor, an array, a Dataset or a DataLoader.
        labels: Their classes, unless `images` brings its own.
        layers: The names of the layers whose kernel matrices are compared. By default they are `stages(net, images)`.
        quorum: How many copies must agree. By default it is nine tenths of the copies, rounded up.
        candidates: How many copies an image gets. They go to the classes that the network finds likeliest, among those
            that have samples. By default every class gets one, as in the paper, and must have a sample.
        e: The offset in the kernel.
        d: The degree of the kernel, from 1 to 8.
        c1: The furthest that a copy may move from the smoothed image, in the L1 norm.
        c2: The same in the L∞ norm.
        steps: The number of RMSprop steps for each copy.
        learning_rate: RMSprop's learning rate.
        rho: The paper's ρ.
        rho_is: Whether RMSprop uses `rho` as its "decay", or as its "momentum" with a decay of 0.99.
        samples: The most samples to keep for each class. The network must classify them correctly once they are
            smoothed. By default it is 16, or as many as fit in 512 MB, and at least one.
        seed: Fixes which samples are kept.

    Raises:
        InputError: A setting is out of range, a layer is unknown or gives no feature maps, or a class has no sample
            though there are no `candidates`.
    """

    name = "kernel-vote"
    tunable = False  # folding batch norm would change what the chosen layers give
    samples: Tensor
    sample_labels: Tensor

    def __init__(
        self,
        net: nn.Module,
        images: Any,
        labels: Any = None,
        layers: str | Sequence[str | int] | None = None,
        quorum: int | None = None,
        *,
        candidates: int | None = None,
        e: float = 0.0,
        d: int = 1,
        c1: float = 30.0,
        c2: float = 0.02,
        steps: int = 10,
        learning_rate: float = 0.07,
        rho: float = 0.1,
        rho_is: str = "decay",
        samples: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(net)
        if samples is not None:
            require_count("samples", samples)
        with torch.inference_mode(False):
            kept, kept_labels = choose_samples(net, images, labels, samples, seed, every_class=candidates is None)
            names = layer_names(stages(net, kept) if layers is None else layers)
        transformation = Transformation(names, e, d, c1, c2, steps, learning_rate, rho, rho_is)
        self._set_up(kept, kept_labels, transformation, quorum, candidates)

    def _set_up(
        self,
        samples: Tensor,
        labels: Tensor,
        transformation: Transformation,
        quorum: int | None,
        candidates: int | None,
    ) -> None:
        self.register_buffer("samples", samples)
        self.register_buffer("sample_labels", labels)
        if candidates is not None:
            require_count("candidates", candidates)
        self.transformation, self.candidates = transformation, candidates
        self.classes = len(labels.unique_consecutive())  # those that have samples
        self.voters = min(candidates or self.classes, self.classes)  # the copies of an image
        self.quorum = -(-9 * self.voters // 10) if quorum is None else quorum
        require_count("quorum", self.quorum, most=self.voters)
        self._prepared_for: object = None
        with isolated(samples.device):
            self._prepare()

    @property
    def settings(self) -> dict[str, Any]:
        candidates = {} if self.candidates is None else {"candidates": self.candidates}
        return asdict(self.transformation) | {"quorum": self.quorum} | candidates

    @classmethod
    def restore(cls, net: nn.Module, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        samples, labels = as_images(tensors["samples"]), tensors["sample_labels"]
        found = labels.unique_consecutive().tolist()
        expected = sorted({n for n in found if n >= 0}) if settings.get("candidates") else list(range(len(found)))
        if len(labels) != len(samples) or found != expected:
            raise InputError("The vote's samples are not sorted by class, or some class has none.")
        vote, chosen = cls.__new__(cls), {**settings, "layers": layer_names(settings["layers"])}
        Wrapper.__init__(vote, net)
        quorum, candidates, samples = chosen.pop("quorum"), chosen.pop("candidates", None), place(samples, net)
        vote._set_up(samples, labels.to(samples.device), Transformation(**chosen), quorum, candidates)
        return vote

    def with_settings(self, **changes: Any) -> Self:
        """Make another vote with the same network and samples.

        Args:
            **changes: New values for any of the keys of `settings`, such as `quorum=3`. A new number of
                `candidates` brings its default quorum.

        Returns:
            The new vote.

        Raises:
            InputError: A setting is unknown or out of range.
        """
        settings = self.settings | {"candidates": self.candidates}
        if unknown := changes.keys() - settings.keys():
            raise InputError(f"The vote has no setting {min(unknown)!r}. It has: {', '.join(settings)}.")
        if changes.get("candidates", self.candidates) != self.candidates:
            settings["quorum"] = None
        return self.restore(self.net, settings | changes, dict(self.named_buffers(recurse=False)))

    def _prepare(self) -> None:
        """Make the optimised copy of the network and the samples' matrices, unless they are of the current weights."""
        tensors = [t.detach() for t in chain(self.net.parameters(), self.net.buffers()) if t.is_floating_point()]
        tensors.append(self.samples[:, :, self.samples.shape[2] // 2])  # one row of each, since there may be many
        state = self.samples.device, self.samples.dtype, torch.stack([t.sum().double() for t in tensors]).tolist()
        if state != self._prepared_for:
            samples = place(self.samples, self.net)
            self._matcher = Matcher(self.net, self.transformation, samples[spaced(CHECKED_SAMPLES, len(samples))])
            size = len(samples) * sum(matrix.nbytes for matrix in self._matcher.matrices(samples[:1]).values())
            self._matrices = self._matcher.matrices(samples) if size <= CACHE_BYTES else None
            self._prepared_for = state

    def _targets(self, rows: Tensor) -> Matrices:
        if self._matrices is None:
            return self._matcher.matrices(place(self.samples[rows], self.net))
        return {name: matrices[rows] for name, matrices in self._matrices.items()}

    def draw(self, x: Tensor) -> Draws:
        """Make the random choices for a vote, with PyTorch's global generator.

        Args:
            x: A batch of images in [0, 1], of the same shape as the samples.

        Returns:
            The choices. Passing them to `vote(x, draws)`, `copies` or `ballots` makes that call repeatable.
        """
        with isolated(x.device):
            ((_, draws),) = self._parts(x, size=len(x))
        return draws

    def _draw(self, smooth: Tensor, logits: Tensor | None) -> Draws:
        """The copies are in the order of their classes. `logits` choose those, unless all have a copy."""
        classes, counts = self.sample_labels.unique_consecutive(return_counts=True)
        chosen = torch.arange(self.voters, device=smooth.device).expand(len(smooth), -1)
        if logits is not None:
            chosen = logits[:, classes].nan_to_num(-math.inf).topk(self.voters).indices.sort().values
        within = torch.randint(2**31, chosen.shape, device=smooth.device) % counts[chosen]
        noise = uniform_noise(smooth[:, None].expand(-1, self.voters, -1, -1, -1))
        return Draws((counts.cumsum(0) - counts)[chosen] + within, noise)

    def _smoothed(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.samples.shape[1:]:
            raise InputError(
                f"The vote's samples have the shape {tuple(self.samples.shape[1:])}, and these images "
                f"{tuple(x.shape[1:])}. Kernel matrices of different sizes can't be compared."
            )
        return median(place(x.detach().clone(), self.net).clamp_(0, 1))

    def _parts(self, x: Tensor, draws: Draws | None = None, size: int = 0) -> Iterator[tuple[Tensor, Draws]]:
        """The smoothed images with their draws, `size` at a time or else a bounded number."""
        smooth = self._smoothed(x)
        self._prepare()
        if draws is not None:
            yield smooth, draws
            return
        size = size or max(1, NOISE_VALUES // (self.voters * self.samples[0].numel()))
        for part, images in zip(smooth.split(size), x.split(size), strict=True):
            logits = self._matcher.view.scores(place(images, self.net)) if self.voters < self.classes else None
            yield part, self._draw(part, logits)

    def _copies(self, smooth: Tensor, draws: Draws, wanted: Tensor | None = None) -> Tensor:
        """The transformed copies at the places where `wanted`, which has a row for each image, is true; or all."""
        places, copies = (draws.samples >= 0 if wanted is None else wanted).nonzero(), []
        for batch in places.tensor_split(-(-len(places) // self._matcher.view.batch_size)):
            image, copy = batch.unbind(1)
            targets = self._targets(draws.samples[image, copy])
            copies.append(self._matcher.transform(smooth[image], draws.noise[image, copy], targets))
        return torch.cat(copies)

    def _answers(self, smooth: Tensor, draws: Draws, logits: Tensor) -> Tensor:
        """Make each image's copies in turn, and only until the rest can't change its vote."""
        ballots, numbers = torch.full_like(draws.samples, -1), torch.arange(self.voters, device=smooth.device)
        while (needed := counting.still_needed(logits, ballots, self.quorum)).any():
            wanted = (ballots < 0) & (numbers < ((ballots >= 0).sum(1) + needed)[:, None])
            undecided = (ballots < 0) & (needed > 0)[:, None]
            if smooth.is_cuda and 4 * undecided.sum() <= self._matcher.view.batch_size:  # as fast as one copy on a GPU
                wanted = undecided
            ballots[wanted] = self._matcher.view.scores(self._copies(smooth, draws, wanted)).argmax(1)
        return counting.decide(logits, ballots, self.quorum)

    def forward(self, x: Tensor, draws: Draws | None = None) -> Tensor:
        logits = scores_of(self.net(x.clone()), len(x))
        with isolated(x.device):
            bare, answers, done = logits.detach().clone(), [], 0
            for smooth, drawn in self._parts(x, draws) if len(x) else ():
                answers.append(self._answers(smooth, drawn, bare[done : (done := done + len(smooth))]))
        return counting.overruled(logits, torch.cat(answers)) if answers else logits

    def copies(self, x: Tensor, draws: Draws | None = None) -> Tensor:
        """Make every transformed copy of each image.

        Args:
            x: A batch of images in [0, 1], of the same shape as the samples.
            draws: The random choices to use, from `draw`. By default new ones are drawn.

        Returns:
            The copies, in the shape (images, copies, channels, height, width). They carry no gradient.
        """
        with isolated(x.device):
            return torch.cat([self._copies(*part) for part in self._parts(x, draws)]).unflatten(0, (len(x), -1))

    def ballots(self, x: Tensor, draws: Draws | None = None) -> Tensor:
        """Make every transformed copy of each image, and classify it.

        Args:
            x: A batch of images in [0, 1], of the same shape as the samples.
            draws: The random choices to use, from `draw`. By default new ones are drawn.

        Returns:
            The network's label for each copy, in the shape (images, copies).
        """
        with isolated(x.device):
            scores = [self._matcher.view.scores(self._copies(*part)) for part in self._parts(x, draws)]
            return torch.cat(scores).argmax(1).view(len(x), -1)

    def toward(self, x: Tensor, samples: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Transform images as the vote does, but toward samples of your own choice.

        Args:
            x: A batch of images in [0, 1], of the same shape as the samples.
            samples: One image for each of `x`. Both are smoothed first.

        Returns:
            The transformed images, and a dict from each layer to each image's loss before the transformation. The loss
            is the summed squared difference between the two kernel matrices.
        """
        with isolated(x.device):
            smooth, goals = self._smoothed(x), self._smoothed(samples)
            self._prepare()
            moved = self._matcher.transform(smooth, uniform_noise(smooth), self._matcher.matrices(goals))
            return moved, self._matcher.losses(smooth, goals)

    def explain(self, image: Any, *, seed: int = 0) -> Explanation:
        """Take the vote on one image, and keep its details. `uf.reporting.vote_picture` draws them.

        Args:
            image: One image, with or without a batch axis.
            seed: Fixes the random choices, as the `seed` of `uf.predict` does.

        Returns:
            The copies, their labels and the answer.

        Raises:
            InputError: There is more than one image, or its shape is not that of the samples.
        """
        with isolated(self.samples.device), seeded_torch(derive_seed("model", seed), self.samples.device):
            x = place(as_images(image[None] if getattr(image, "ndim", 4) == 3 else image), self.net)
            if len(x) != 1:
                raise InputError(f"explain takes one image, not {len(x)}.")
            ((smooth, draws),) = self._parts(x)
            copies = self._copies(smooth, draws)
            logits, ballots = self._matcher.view.scores(x), self._matcher.view.scores(copies).argmax(1)
            answers = int(logits.argmax()), int(counting.decide(logits, ballots[None], self.quorum))
        samples, names = self.samples[rows := draws.samples[0]], getattr(self, "class_names", None)
        classes = self.sample_labels[rows]
        return Explanation(x[0], smooth[0], samples, copies, ballots, *answers, self.quorum, names, classes)

    def committee(self, x: Tensor, *, full_gradient: bool = False, copies: int | None = None) -> Tensor:
        """Compute a differentiable substitute for the vote, which the paper's attacker uses in its scenario B.

        Args:
            x: A batch of images in [0, 1], of the same shape as the samples.
            full_gradient: Whether the backward pass goes through the RMSprop steps, which costs about four times as
                much. By default it treats them as the identity, as the paper does.
            copies: Use only this many of each image's copies, chosen at random. By default all are used.

        Returns:
            For each image, the sum of its copies' logits, each divided by its L2 norm.

        Raises:
            InputError: `copies` is out of range.
        """
        smooth, draws = median(place(x, self.net)), self.draw(x)
        with isolated(x.device):
            if copies is not None:
                require_count("copies", copies, most=self.voters)
                chosen = torch.rand(draws.samples.shape, device=smooth.device).argsort(1) < copies
                draws = Draws(*(each[chosen].unflatten(0, (len(x), -1)) for each in (draws.samples, draws.noise)))
            made = self.copies(x, draws).flatten(0, 1)
        origin = smooth.repeat_interleave(draws.samples.shape[1], 0)
        path = origin - origin.detach()
        if full_gradient and path.requires_grad:
            path.register_hook(partial(self._through_the_steps, origin.detach(), draws))
        # The network runs again in the backward pass, batch by batch: a graph for every copy would not fit in memory.
        view, run = self._matcher.view, isolated(x.device)(self._matcher.view.run)
        batches = (made + path).split(view.batch_size)
        scores = torch.cat([checkpoint(run, batch, use_reentrant=False) for batch in batches])
        return F.normalize(scores, dim=1).unflatten(0, (len(x), -1)).sum(1)

    def _through_the_steps(self, origin: Tensor, draws: Draws, gradient: Tensor) -> Tensor:
        """Each step keeps a forward and a backward pass in memory, so the batches are that much smaller."""
        size = max(1, self._matcher.view.batch_size // max(1, 2 * self.transformation.steps))
        with isolated(origin.device):
            columns = origin, draws.noise.flatten(0, 1), draws.samples.flatten(), gradient
            batches = zip(*(each.split(size) for each in columns), strict=True)
            return torch.cat(
                [self._matcher.backward(x, noise, self._targets(rows), up) for x, noise, rows, up in batches]
            )

    def attack_views(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Offer the audit functions to take gradients from, since the vote itself has no useful gradient.

        Returns:
            What the paper's two attackers use: the bare network as "scenario A", and `committee` as "scenario B". Then
            "full gradient", which is `committee` on a few copies, with the true gradient through their steps.
        """
        unrolled = partial(vote_views.unrolled, self)
        return {"scenario A": self.net, "scenario B": self.committee, "full gradient": unrolled}

    def cheap_attack_views(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Offer the audit views that make few RMSprop steps, which are nearly all of the vote's cost.

        Returns:
            The network on two smoothed copies with opposite noise, which the audit uses on all images. Then, for the
            images that are closest to breaking, the mean of that and the bare network, and the full gradient.
        """
        return {name: partial(view, self) for name, view in vote_views.CHEAP.items()}
