"""Choosing the training images that the vote moves its copies toward."""

from typing import Any

import torch
from torch import Tensor, nn

from unfooled.defenses.baselines import median
from unfooled.errors import InputError
from unfooled.runtime.devices import place
from unfooled.runtime.inputs import as_images, gathered, require_classes
from unfooled.runtime.prediction import predict
from unfooled.runtime.seeding import derive_seed

USUAL_SAMPLES, SAMPLE_BYTES = 16, 2**29  # for each class, unless all together would take more memory than this


def choose_samples(
    net: nn.Module, images: Any, labels: Any, each: int | None, seed: int, *, every_class: bool
) -> tuple[Tensor, Tensor]:
    """Up to `each` smoothed images of each class that `net` gets right, chosen at random and sorted by class.

    Only as many images are classified as it takes to find them. A class may have none, unless `every_class` is asked.
    """
    pixels, labels = gathered(images, labels)
    first = place(as_images(pixels[:1]), net)
    classes = predict(net, first, seed=0).shape[1]
    require_classes(labels := labels.cpu(), classes)
    counts = labels.bincount(minlength=classes)
    each = each or max(1, min(USUAL_SAMPLES, SAMPLE_BYTES // (first.nbytes * int(counts.count_nonzero()))))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(derive_seed("samples", seed)))
    samples, kept = first.new_empty(int(counts.clamp_max(each).sum()), *first.shape[1:]), list[int]()
    for label, of_class in enumerate(order[labels[order].argsort(stable=True)].split(counts.tolist())):
        last = len(kept) + each
        for rows in of_class.split(2 * each) if len(of_class) else ():
            smooth = median(place(as_images(pixels[rows]), net))
            correct = smooth[predict(net, smooth, seed=0).argmax(1) == label][: last - len(kept)]
            samples[len(kept) : len(kept) + len(correct)] = correct
            kept += [label] * len(correct)
            if len(kept) == last:
                break
        if every_class and label not in kept[-1:]:
            raise InputError(_lacking(net, label, len(of_class)))
    if not kept:
        raise InputError(f"The vote needs correctly classified training images, and none of the {len(labels)} is.")
    return samples[: len(kept)], torch.tensor(kept, device=samples.device)


def _lacking(net: nn.Module, label: int, given: int) -> str:
    names = getattr(net, "class_names", ())
    name = f"{label} ({names[label]})" if label < len(names) and names[label] != str(label) else label
    cause = f"the network gets none of its {given} right" if given else "there are none"
    return (
        f"The vote needs a correctly classified, smoothed training image of class {name}, but {cause}. "
        "With a number of candidates, it does without such classes."
    )
