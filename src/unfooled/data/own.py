"""A user's own images, from a folder, a CSV file, an `.npz` file or Parquet, made to fit a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from unfooled.data import arrays, folders, parquet, sizes, tables
from unfooled.data.augmentation import Augmentation
from unfooled.data.classes import REMEDY, Classes, Matching, distinct
from unfooled.data.collection import Collection, Shape, plain, printable
from unfooled.data.pictures import read_images
from unfooled.data.sizes import Size
from unfooled.data.splits import Data, Split, spaced
from unfooled.errors import InputError, require_count
from unfooled.files import PathLike
from unfooled.inputs import as_labelled


def _splits(path: Path) -> dict[str | None, Collection]:
    if not path.exists():
        raise InputError(f"There is no folder or file {path}.")
    if path.is_dir():
        shards = [file for file in folders.entries(path)[1] if file.suffix.lower() == ".parquet"]
        return parquet.read(shards) if shards else folders.read(path)
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            return tables.read(path)
        case ".npz":
            return arrays.read(path)
        case ".parquet":
            return parquet.read([path])
    raise InputError(f"{path} is not a folder with a folder for each class, or a .csv, .npz or .parquet file.")


@dataclass(frozen=True, eq=False)
class Pictures(Dataset[tuple[Tensor, int]]):
    """A Dataset that reads each image when it is asked for. `class_names` are the model's, or stand in for them.

    `guessed` says that the model names no classes, so that the data's were taken in their order.
    """

    collection: Collection
    rows: Sequence[int]
    labels: Sequence[int]
    shape: Shape
    crop: float
    class_names: Sequence[str]
    guessed: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        return self.collection.images.read(row, self.shape, self.crop), self.labels[row]

    @property
    def names(self) -> list[str]:
        return [self.collection.names[row] for row in self.rows]

    def split(self) -> Split:
        """All the images, in memory."""
        return Split(*as_labelled(self, None, keep_bytes=True))


def _fit(splits: Sequence[Collection], model: nn.Module | None, classes: Classes | None, size: Size) -> list[Pictures]:
    found = distinct(splits)
    shape, count = sizes.shape_for([each.images for each in splits], model, size), len(found)
    mapping = classes if isinstance(classes, Mapping) else None
    names = None if isinstance(classes, Mapping) else classes
    if model is None:
        names = names or found
        count = len(names)
    else:
        shape, count = sizes.probe(model, shape)
    named = names or mapping or getattr(model, "class_names", None)
    guessed = not named and len(found) == count and not all(plain(n).isdecimal() for n in found)
    names = found if guessed else names
    matching = Matching.of(model, count, names)
    labels = [matching.indices(each.labels, mapping) for each in splits]
    names = _shown(matching, labels[0], splits[0].labels)
    crop = sizes.crop_of(model)
    return [
        Pictures(each, range(len(own)), own, shape, crop, names, guessed)
        for each, own in zip(splits, labels, strict=True)
    ]


def read(
    path: PathLike,
    model: nn.Module | None = None,
    *,
    classes: Classes | None = None,
    size: Size = None,
    limit: int | None = None,
) -> Pictures:
    """The images at `path`, to audit `model` on: its test or validation split, if it has splits.

    Labels are matched to the model's `class_names`. `classes` lists those in order, or maps labels to them or to
    indices. `size` is a side, or (height, width), for a model with no `shape`. `limit` images are spread over all.
    """
    splits = _splits(Path(path))
    chosen = next(splits[name] for name in ("test", "validation", None, "train") if name in splits)
    (pictures,) = _fit([chosen], model, classes, size)
    if not (count := len(pictures)):
        raise InputError(f"There are no images in {path}.")
    if limit is None:
        return pictures
    require_count("limit", limit)
    return replace(pictures, rows=spaced(limit, count))


def read_splits(
    path: PathLike, model: nn.Module | None = None, *, classes: Classes | None = None, size: Size = None
) -> Data:
    """The images at `path`, in memory, to train on. A tenth is held out for validation, unless it has that split."""
    splits = _splits(Path(path))
    if "train" not in splits and None not in splits:
        raise InputError(f"{path} has no training split, only {' and '.join(map(str, splits))}.")
    splits = {"train": splits.pop("train" if "train" in splits else None)} | splits
    fitted = dict(zip(splits, _fit(list(splits.values()), model, classes, size), strict=True))
    train = fitted["train"]
    names = tuple(train.class_names)
    if len(names) < 2:
        raise InputError(f"{path} has only the class {names[0]!r}. Training needs at least two.")
    whole = train.split()
    data = Data.from_tensors(whole.pixels, whole.labels, names)
    if "validation" in fitted:
        data = replace(data, train=whole, validation=fitted["validation"].split())
    test = fitted["test"].split() if "test" in fitted else data.test
    # Shifts keep the class of any picture, and mirrors may not.
    shift = Augmentation(shift=min(train.shape[1:]) // 14)
    return replace(data, name=printable(path), test=test, augmentation=shift)


def classes_in(path: PathLike) -> tuple[str, ...]:
    """The names of the classes at `path`, in the order that a new network gets them."""
    return tuple(distinct(list(_splits(Path(path)).values())))


def read_files(
    paths: Sequence[PathLike], model: nn.Module, *, classes: Classes | None = None, size: Size = None
) -> tuple[Tensor, Sequence[str] | None]:
    """Image files with no labels, as `model` takes them, and the names of its classes."""
    if isinstance(classes, Mapping):
        raise InputError("Images without labels need no mapping. List the model's classes in order.")
    shape, count = sizes.probe(model, sizes.shape_for([folders.Files(list(map(Path, paths)))], model, size))
    return read_images(paths, shape, sizes.crop_of(model)), Matching.of(model, count, classes).names


def relabelled(data: Data, model: nn.Module, classes: Classes | None = None) -> Data:
    """A named data set with `model`'s indices as its labels, if the model was made for its images and classes."""
    if (shape := sizes.shape_of(model) or data.shape) != data.shape:
        raise InputError(f"The network takes images of shape {shape}, but {data.name} has {data.shape}.")
    count = sizes.count_classes(model, data.shape)
    mapping = classes if isinstance(classes, Mapping) else None
    matching = Matching.of(model, count, None if isinstance(classes, Mapping) else classes)
    if not (matching.names or mapping) and count == len(data.classes):
        return data
    if not (mapping or all(map(matching.knows, data.classes))):
        own = f"other classes ({', '.join(matching.names[:3])}, ...)" if matching.names else f"{count} classes"
        raise InputError(
            f"The network has {own}, not those of {data.name} ({', '.join(data.classes[:3])}, ...). {REMEDY}"
        )
    indices = matching.indices(data.classes, mapping)
    splits = {
        name: Split(s.pixels, torch.tensor(indices)[s.labels]) for name, s in vars(data).items() if isinstance(s, Split)
    }
    return replace(data, classes=tuple(_shown(matching, indices, data.classes)), **splits)  # type: ignore[arg-type]


def _shown(matching: Matching, indices: Sequence[int], labels: Sequence[str]) -> Sequence[str]:
    """The names to show for the model's classes: its own or, if it has none, the labels that stand for them."""
    own = dict(zip(indices, labels, strict=True))
    return matching.names or [own.get(index, str(index)) for index in range(matching.count)]
