"""Choosing the training images whose kernel matrices the vote's copies are moved toward."""

from typing import Any

import torch
from torch import Tensor, nn

from unfooled.defenses.median import median
from unfooled.errors import InputError
from unfooled.runtime.devices import place
from unfooled.runtime.inputs import as_images, gathered, require_classes
from unfooled.runtime.prediction import predict
from unfooled.runtime.seeding import derive_seed


def choose_samples(net: nn.Module, images: Any, labels: Any, each: int, seed: int) -> tuple[Tensor, Tensor]:
    """Up to `each` smoothed images of every class that `net` gets right, chosen at random and sorted by class.

    Only as many images are classified as it takes to find them.
    """
    pixels, labels = gathered(images, labels)
    classes = predict(net, pixels[:1], seed=0).shape[1]
    require_classes(labels := labels.cpu(), classes)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(derive_seed("samples", seed)))
    by_class = order[labels[order].argsort(stable=True)].split(labels.bincount(minlength=classes).tolist())
    samples = []
    for label, candidates in enumerate(by_class):
        correct: list[Tensor] = []
        for rows in candidates.split(2 * each) if len(candidates) else ():
            smooth = median(place(as_images(pixels[rows]), net))
            correct += smooth[predict(net, smooth, seed=0).argmax(1) == label].unbind()
            if len(correct) >= each:
                break
        if not correct:
            names = getattr(net, "class_names", ())
            name = f"{label} ({names[label]})" if label < len(names) and names[label] != str(label) else label
            cause = f"the network gets none of its {len(candidates)} right" if len(candidates) else "there are none"
            needed = f"a correctly classified, smoothed training image of class {name}"
            raise InputError(f"The vote needs {needed}, but {cause}.")
        samples.append(torch.stack(correct[:each]))
    counts = torch.tensor([len(chosen) for chosen in samples], device=samples[0].device)
    return torch.cat(samples), torch.repeat_interleave(counts)
