"""Where models enter: each form that is accepted becomes a module from any batch of images to class scores."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.runtime.devices import place, precision_of
from unfooled.runtime.failures import ModelError, model_may_fail
from unfooled.runtime.fixed_batches import AnyBatch, in_batches_of, is_exported, named_sizes
from unfooled.runtime.functions import Called
from unfooled.runtime.modes import borrowed
from unfooled.runtime.outputs import OutputError, rows_of
from unfooled.runtime.seeding import seeded
from unfooled.runtime.storage import Pixels

Model = nn.Module | torch.export.ExportedProgram | Callable[[Any], Any]
LABEL_COLUMNS = 1024  # of the one-hot rows for a model that gives labels, unless its first labels call for more
PROBED = 8  # images


class Reading(Enum):
    """What a model's output means."""

    SCORES = auto()
    LOGIT = auto()  # one for each image, which is above 0 for class 1
    PROBABILITY = auto()  # of class 1
    LABELS = auto()


class Adapted(nn.Module):
    """`net`, run on batches of `size` if it needs them, with its output turned into scores as `reading` says.

    If `not_singly`, `size` is needed only for a single image. Labels become one-hot rows of so many `columns`.
    """

    def __init__(
        self,
        net: nn.Module,
        size: int | None,
        reading: Reading = Reading.SCORES,
        columns: int = 0,
        *,
        not_singly: bool = False,
    ) -> None:
        super().__init__()
        self.net, self.size, self.reading, self.columns, self.not_singly = net, size, reading, columns, not_singly
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        if self.size is None or (self.not_singly and len(x) > 1):
            rows = rows_of(self.net(x), len(x)).to(x.device)
        else:
            rows = in_batches_of(self.size, self.net, x).to(x.device)
        if self.reading is Reading.SCORES:
            return rows
        if self.reading is Reading.LABELS:
            if ((rows < 0) | (rows >= self.columns) | (rows != rows.long())).any():
                raise InputError(
                    f"The model gives labels, which must be whole numbers from 0 to {self.columns - 1}, but they range "
                    f"from {rows.min():g} to {rows.max():g}. For more classes, return one-hot rows."
                )
            return F.one_hot(rows[:, 0].long(), self.columns).to(x.dtype)
        rows = rows if rows.dtype == torch.float64 else rows.float()
        if self.reading is Reading.LOGIT:
            return torch.cat([-rows, rows], 1) / 2
        if ((rows < 0) | (rows > 1)).any():
            raise InputError(
                "The model's one output was read as a probability, since it lay in [0, 1] on every image tried, but "
                "now it does not. If it is a logit z, return torch.cat([-z, z], 1)."
            )
        return torch.cat([1 - rows, rows], 1)


def as_module(model: Model) -> nn.Module:
    """An exported program or a function as a module. Anything that is no model is refused."""
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, type) or not callable(model):
        seen = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        advice = " Open a file or a name with uf.open_model." * isinstance(model, str)
        raise InputError(
            f"The model must be a torch.nn.Module or a function from images to scores, not {seen}.{advice}"
        )
    return model if isinstance(model, nn.Module) else Called(model)


def adapt(model: Model, images: Pixels, batch_size: int | None = None) -> nn.Module:
    """`model` itself if it needs no adapting, or fails in a way that none can mend, and otherwise a module around it.

    It is tried on a few of the `images`, never on more than `batch_size` at once.
    """
    if isinstance(net := as_module(model), Adapted | AnyBatch):
        return net
    x = place(images[:PROBED], net)
    with borrowed(net), seeded(0, x.device), torch.inference_mode(False), torch.no_grad():
        x = x.to(precision_of(net) or x.dtype)
        if not (sizes := _working_sizes(net, x, batch_size)):
            return net
        size, first = min(sizes), next(iter(sizes.values()))
        if max(sizes) > 3 or (len(sizes) == 1 and size != batch_size) or any(map(is_exported, net.modules())):
            net = batched(net, x, size, batch_size)
        elif size > 1:
            net = Adapted(net, size, not_singly=True)
        if first.shape[1] > 1:
            return net
        return Adapted(net, None, *_reading(net, x, batch_size))


def batched(net: nn.Module, x: Tensor, size: int | None, most: int | None = None) -> nn.Module:
    """`net`, which takes batches of `size` if that is given, for any number of images like `x`, up to the `most`.

    A copy that takes them all at once is used if it answers as `net` does. Otherwise they go through in turns.
    """
    if size is None:
        return net
    in_turns, count = Adapted(net, size), 3 * size
    if count <= (most or count) and not _is_function(net):
        noise = torch.rand(count, *x.shape[1:], generator=torch.Generator().manual_seed(0)).to(x)
        points, at_once = _batch(x, count) * (0.8 + 0.2 * noise), AnyBatch(net, size)
        with model_may_fail(), torch.no_grad():
            found, wanted = at_once(points.clone()).float(), in_turns(points).float()
            if (found - wanted).abs().max() <= (2e-3 if x.is_cuda else 1e-4) * wanted.abs().max():
                return at_once
    return in_turns


def _is_function(net: nn.Module) -> bool:
    """Such a model may be a remote service, whose batches can't be stretched and whose queries cost money."""
    return any(isinstance(module, Called) for module in net.modules())


def with_adapted[T](model: Model, images: Pixels, batch_size: int | None, work: Callable[[nn.Module], T]) -> T:
    """Do `work` with the model. A module is tried as it is first, so that an ordinary one is spared further passes."""
    if not isinstance(model, nn.Module) or any(map(is_exported, model.modules())):
        return work(adapt(model, images, batch_size))
    with model_may_fail() as failures:
        return work(model)
    ours = isinstance(failures[0], InputError) and not isinstance(failures[0], ModelError | OutputError)
    if ours or (adapted := adapt(model, images, batch_size)) is model:
        raise failures[0]
    return work(adapted)


def _batch(x: Tensor, size: int) -> Tensor:
    return x[torch.arange(size, device=x.device) % len(x)]


def _working_sizes(net: nn.Module, x: Tensor, most: int | None) -> dict[int, Tensor]:
    """The output for each of the batch sizes 1, 2 and 3 that works or, if none does, for one that its errors name."""
    outputs, errors = dict[int, Tensor](), list[Exception]()

    def attempt(size: int) -> None:
        with model_may_fail() as failures:
            outputs[size] = rows_of(net(_batch(x, size)), size)
        errors.extend(failures)

    for size in range(1, min(3, most or 3) + 1):
        attempt(size)
    for size in () if outputs else dict.fromkeys([*named_sizes(errors[0], x[0]), most or 0]):
        if not outputs and 3 < size <= (most or size):
            attempt(size)
    return outputs


def _reading(net: nn.Module, x: Tensor, batch_size: int | None) -> tuple[Reading, int]:
    """What a single value for each image means, and how many columns labels need.

    A probability stays in [0, 1] on noise, on black and on white. A module is also shown values
    far outside [0, 1], which drive a weak model's logit out of that range.
    """

    def outputs(images: Tensor) -> Tensor:
        return torch.cat([rows_of(net(batch.clone()), len(batch)) for batch in images.split(batch_size or PROBED)])

    noise = torch.rand(4, *x.shape[1:]).to(x).round()
    values = outputs(torch.cat([x, noise, 0 * noise[:1], 0 * noise[:1] + 1]))
    if values.dtype == torch.bool:
        return Reading.LABELS, 2
    whole = bool(((values == values.long()) & (values >= 0)).all())
    if not values.is_floating_point() or (whole and values.max() > 1):
        named = len(next(filter(None, (getattr(each, "class_names", None) for each in net.modules())), ()))
        return Reading.LABELS, named or max(LABEL_COLUMNS, min(4 * int(values.max()), 2**15))
    for factor in () if _is_function(net) else (200, -200):
        with model_may_fail():
            values = torch.cat([values, outputs(factor * (noise - 0.5)).nan_to_num(0.5)])
    return Reading.LOGIT if ((values < 0) | (values > 1)).any() else Reading.PROBABILITY, 0
