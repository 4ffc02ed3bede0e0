"""A user's own images, from a folder, a CSV file, an `.npz` file or Parquet, made to fit a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from unfooled.data import arrays, choosing, folders, parquet, sizes, tables
from unfooled.data.augmentation import Augmentation
from unfooled.data.choosing import Reading, Splits
from unfooled.data.classes import REMEDY, Classes, Matching, distinct, names_and_mapping
from unfooled.data.collection import Collection
from unfooled.data.names import plain, printable
from unfooled.data.pictures import Framing, Shape
from unfooled.data.sizes import Size
from unfooled.data.splits import Data, Split, spaced
from unfooled.errors import InputError, require_count
from unfooled.runtime.files import PathLike
from unfooled.runtime.inputs import gathered
from unfooled.runtime.prediction import class_names_of


def _splits(path: Path, reading: Reading) -> Splits:
    if not path.exists():
        raise InputError(f"There is no folder or file {path}.")
    if path.is_dir():
        if shards := parquet.files_in(path):
            return parquet.read(shards, path, reading)
        if reading.label_column is not None:
            raise InputError(f"--label-column is for tables. In {path}, each image's folder is its label.")
        return folders.read(path, reading)
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            return tables.read(path, reading)
        case ".npz":
            return arrays.read(path, reading)
        case ".parquet":
            return parquet.read_table([path], path.parent, reading)
    raise InputError(f"{path} is not a folder with a folder for each class, or a .csv, .npz or .parquet file.")


@dataclass(frozen=True, eq=False)
class Pictures(Dataset[tuple[Tensor, int]]):
    """A Dataset that reads each image when it is asked for. `class_names` are the model's, or stand in for them.

    `guessed` says that the model names no classes, so that the data's were taken in their order. `split_name` is the
    split that the images come from, as the data names it, or None if it has no splits.
    """

    collection: Collection
    rows: Sequence[int]
    labels: Sequence[int]
    framing: Framing
    class_names: Sequence[str]
    guessed: bool = False
    split_name: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        return self.collection.images.read(self.collection.rows[row], self.framing), self.labels[row]

    @property
    def shape(self) -> Shape:
        return self.framing.shape

    @property
    def names(self) -> list[str]:
        return [self.collection.names[row] for row in self.rows]

    def split(self, folder: Path | None = None) -> Split:
        """All the images, read once. If they are many, they are kept in a temporary file, in `folder` if given."""
        return Split(*gathered(self, None, folder))


def _fit(
    splits: Sequence[Collection],
    model: nn.Module | None,
    classes: Classes | None,
    size: Size,
    white_level: float | None,
) -> list[Pictures]:
    found = distinct(splits)
    stored = (each.images.shape(row) for each in splits for row in each.rows)
    shape, count = sizes.shape_for(stored, model, size), len(classes or found)
    if model is not None:
        shape, count = sizes.probe(model, shape)
    names, mapping = names_and_mapping(classes, model, count)
    if model is None:
        count = len(names := names or found)
    named = names or mapping or class_names_of(model)
    guessed = not named and len(found) == count and not all(plain(n).isdecimal() for n in found)
    matching = Matching.of(model, count, found if guessed else names)
    labels = [matching.indices(each.labels, mapping) for each in splits]
    names, framing = _display_names(matching, labels[0], splits[0].labels), sizes.framing_for(model, shape, white_level)
    return [Pictures(each, range(len(y)), y, framing, names, guessed) for each, y in zip(splits, labels, strict=True)]


def read(
    path: PathLike,
    model: nn.Module | None = None,
    *,
    classes: Classes | None = None,
    size: Size = None,
    limit: int | None = None,
    split: str | None = None,
    label_column: str | None = None,
    white_level: float | None = None,
) -> Pictures:
    """The images at `path`, to audit `model` on.

    Args:
        path: A folder, or a CSV, `.npz` or Parquet file.
        model: Its `class_names` are what labels are matched to, and its `shape` what images are scaled to.
        classes: The model's classes in order, or a mapping from labels to their names or indices.
        size: A side, or (height, width), for a model with no `shape`.
        limit: Take only so many images, spread over all.
        split: The split to take. By default it is the test split, or else the validation split. With "none", nothing
            is taken for a split.
        label_column: The column or array that holds the labels, where its name does not show it.
        white_level: The value of white, in images that don't have 8 bits.

    Raises:
        InputError: The data can't be read, or its split, labels, classes or scale could be read in several ways.
    """
    name, chosen = choosing.for_testing(_splits(Path(path), Reading(split, label_column)), split, Path(path))
    (pictures,) = _fit([chosen], model, classes, size, white_level)
    if limit is not None:
        require_count("limit", limit)
    return replace(pictures, rows=pictures.rows if limit is None else spaced(limit, len(pictures)), split_name=name)


def read_splits(
    path: PathLike,
    model: nn.Module | None = None,
    *,
    classes: Classes | None = None,
    size: Size = None,
    split: str | None = None,
    label_column: str | None = None,
    white_level: float | None = None,
    folder: PathLike | None = None,
) -> Data:
    """The images at `path`, to train on. A tenth is held out for validation, unless the data has that split.

    The arguments are those of `read`, but `split` names the training split. Images that would take much memory are
    kept in a temporary file, in `folder` if one is given.
    """
    splits = choosing.for_training(_splits(Path(path), Reading(split, label_column)), split, Path(path))
    fitted = dict(zip(splits, _fit(list(splits.values()), model, classes, size, white_level), strict=True))
    train, place = fitted["train"], None if folder is None else Path(folder)
    names = tuple(train.class_names)
    if len(names) < 2:
        raise InputError(f"{path} has only the class {names[0]!r}. Training needs at least two.")
    whole = train.split(place)
    data = Data.from_tensors(whole.pixels, whole.labels, names)
    if "validation" in fitted:
        data = replace(data, train=whole, validation=fitted["validation"].split(place))
    test = fitted["test"].split(place) if "test" in fitted else data.test
    # A shift keeps the class of any image. Mirroring may change it, as it does for digits.
    shift = Augmentation(shift=min(train.shape[1:]) // 14)
    return replace(data, name=printable(path), test=test, augmentation=shift)


def classes_in(path: PathLike, *, split: str | None = None, label_column: str | None = None) -> tuple[str, ...]:
    """The names of the classes at `path`, in the order that a new network gets them. See `read` for the options."""
    splits = _splits(Path(path), Reading(split, label_column))
    if split is None and "train" not in choosing.kinds_of(splits):
        return tuple(distinct([choosing.for_testing(splits, split, Path(path))[1]]))
    return tuple(distinct(list(choosing.for_training(splits, split, Path(path)).values())))


def read_images(
    paths: Sequence[PathLike], shape: Sequence[int], crop: float = 1.0, *, white_level: float | None = None
) -> Tensor:
    """Read image files as a `uint8` batch of `shape` (channels, height, width), cropped about the centre to fit.

    `crop` is the share of each side that is then kept. `white_level` is the value of white, in files that don't have
    8 bits.
    """
    return folders.image_files(paths).read_all(Framing((shape[0], shape[1], shape[2]), crop, None, white_level))


def read_files(
    paths: Sequence[PathLike],
    model: nn.Module,
    *,
    classes: Classes | None = None,
    size: Size = None,
    white_level: float | None = None,
) -> tuple[Tensor, Sequence[str] | None]:
    """Image files with no labels, as `model` takes them, and the names of its classes. See `read` for the options."""
    files = folders.image_files(paths)
    shape, count = sizes.probe(model, sizes.shape_for(map(files.shape, range(len(paths))), model, size))
    names, mapping = names_and_mapping(classes, model, count)
    if mapping and set(mapping) != set(map(str, range(count))):
        raise InputError("Images without labels need no mapping. List the model's classes in order.")
    return files.read_all(sizes.framing_for(model, shape, white_level)), Matching.of(model, count, names).names


def relabelled(data: Data, model: nn.Module, classes: Classes | None = None) -> Data:
    """A named data set with `model`'s indices as its labels, if the model was made for its images and classes."""
    if (shape := sizes.shape_of(model) or data.shape) != data.shape:
        raise InputError(f"The network takes images of shape {shape}, but {data.name} has {data.shape}.")
    count = sizes.count_classes(model, data.shape)
    names, mapping = names_and_mapping(classes, model, count)
    matching = Matching.of(model, count, names)
    if not (matching.names or mapping) and count == len(data.classes):
        return data
    if not (mapping or all(map(matching.knows, data.classes))):
        own = f"other classes ({', '.join(matching.names[:3])}, ...)" if matching.names else f"{count} classes"
        raise InputError(
            f"The network has {own}, not those of {data.name} ({', '.join(data.classes[:3])}, ...). {REMEDY}"
        )
    table = torch.tensor(indices := matching.indices(data.classes, mapping))
    train, validation, test = (Split(s.pixels, table[s.labels]) for s in (data.train, data.validation, data.test))
    return Data(data.name, _display_names(matching, indices, data.classes), train, validation, test, data.augmentation)


def _display_names(matching: Matching, indices: Sequence[int], labels: Sequence[str]) -> tuple[str, ...]:
    """The names to show for the model's classes: its own or, if it has none, the labels that stand for them."""
    own = dict(zip(indices, labels, strict=True))
    return tuple(matching.names or (own.get(index, str(index)) for index in range(matching.count)))
