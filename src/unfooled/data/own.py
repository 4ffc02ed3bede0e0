"""A user's own images, from a folder, a CSV file, an `.npz` file or Parquet, made to fit a model."""

from collections.abc import Mapping, Sequence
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
    """A Dataset of (image, class index) pairs that reads each image when it is asked for. `read` makes one.

    Attributes:
        collection: The stored images, with their names and their labels as the data spells them.
        rows: Which images of the collection are used.
        labels: The model's class index for each image of the collection.
        framing: How a stored image is cropped and scaled.
        class_names: The model's class names or, if it has none, the labels that stand for its classes.
        guessed: Whether the model names no classes, so that the data's classes were assigned to it in their order.
        split_name: The data's own name for the split that the images come from, or None if it has no splits.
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
        """The channels, height and width that each image is brought to."""
        return self.framing.shape

    @property
    def names(self) -> list[str]:
        """The name of each image, such as its file's path within the data."""
        return [self.collection.names[row] for row in self.rows]

    def split(self, folder: Path | None = None) -> Split:
        """Read all the images once. If they would take much memory, they are kept in a temporary file.

        Args:
            folder: Where to put that file. By default it is the system's temporary folder.

        Returns:
            The images with their labels.
        """
        return Split(*gathered(self, None, folder))


def _fit(
    splits: list[Collection], model: nn.Module | None, classes: Classes | None, size: Size, white_level: float | None
) -> list[Pictures]:
    found = distinct(splits)
    stored = (each.images.shape(row) for each in splits for row in each.rows)
    shape, count = sizes.shape_for(stored, model, size), len(classes or found)
    if model is not None:
        indexed = isinstance(classes, Mapping) or (not classes and all(plain(name).isdecimal() for name in found))
        shape, count = sizes.probe(model, shape, None if indexed else count)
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
    """Open your own labelled images, to audit or attack a model on.

    Args:
        path: A folder with a folder of images for each class, a CSV, `.npz` or Parquet file, or a folder of Parquet
            files.
        model: The model. Labels are matched to its `class_names`, and images are scaled to its `shape`.
        classes: The model's class names in order, or a mapping from the data's labels to the model's class names or
            indices.
        size: The side, or the height and width, that the images are scaled to. By default it comes from the model's
            `shape`, or else from the images.
        limit: The most images to take, at even intervals through the data.
        split: The split to take. By default it is the test split, or else the validation split, or all the images if
            there are no splits. With "none", no name in the data is treated as a split.
        label_column: The column or array that holds the labels, if its name does not show that.
        white_level: The pixel value that means white, for images that do not have 8 bits.

    Returns:
        A Dataset that reads each image when it is asked for.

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
    """Read your own labelled images, to train on. A tenth is held out for validation, unless the data has that split.

    Args:
        path: A folder with a folder of images for each class, a CSV, `.npz` or Parquet file, or a folder of Parquet
            files.
        model: The model to be fine-tuned, whose classes and shape the data must fit; or None for a new network.
        classes: The model's class names in order, or a mapping from the data's labels to the model's class names or
            indices.
        size: The side, or the height and width, that the images are scaled to. By default it comes from the model's
            `shape`, or else from the images.
        split: The split to train on. By default it is the training split, or all the images if there are no splits.
            With "none", no name in the data is treated as a split.
        label_column: The column or array that holds the labels, if its name does not show that.
        white_level: The pixel value that means white, for images that do not have 8 bits.
        folder: Where images that would take much memory are kept, in a temporary file. By default it is the system's
            temporary folder.

    Returns:
        The data, with small shifts as its augmentation. Its test split is empty unless the files have a labelled one.

    Raises:
        InputError: The data can't be read, could be read in several ways, or has only one class.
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
    """List the classes of your own data, without decoding its images.

    Args:
        path: A folder with a folder of images for each class, a CSV, `.npz` or Parquet file, or a folder of Parquet
            files.
        split: The split to train on, as in `read_splits`.
        label_column: The column or array that holds the labels, if its name does not show that.

    Returns:
        The names of the classes, in the order that a new network gets them.

    Raises:
        InputError: The data can't be read, or its split or labels could be read in several ways.
    """
    splits = _splits(Path(path), Reading(split, label_column))
    if split is None and "train" not in choosing.kinds_of(splits):
        return tuple(distinct([choosing.for_testing(splits, split, Path(path))[1]]))
    return tuple(distinct(list(choosing.for_training(splits, split, Path(path)).values())))


def read_images(
    paths: Sequence[PathLike], shape: Sequence[int], crop: float = 1.0, *, white_level: float | None = None
) -> Tensor:
    """Read image files into one batch. Each is cropped about its centre to the right proportions, and then scaled.

    Args:
        paths: The files.
        shape: The channels (1 or 3), height and width to bring them to.
        crop: The share of each side that is kept.
        white_level: The pixel value that means white, for images that do not have 8 bits.

    Returns:
        The images as `uint8`, NCHW.

    Raises:
        InputError: There are no paths, or a file can't be read as an image.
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
    """Read image files that have no labels, in the shape that a model takes.

    Args:
        paths: The files.
        model: The model that is to classify them.
        classes: The model's class names in order, in place of its own.
        size: The side, or the height and width, that the images are scaled to. By default it comes from the model's
            `shape`, or else from the images.
        white_level: The pixel value that means white, for images that do not have 8 bits.

    Returns:
        The images as `uint8`, NCHW; and the names of the model's classes, or None if they are not known.

    Raises:
        InputError: There are no paths, a file can't be read, the size is unclear, or `classes` does not list the
            model's classes.
    """
    files = folders.image_files(paths)
    shape = sizes.shape_for(map(files.shape, range(len(paths))), model, size)
    shape, count = sizes.probe(model, shape, len(classes or ()))
    names, mapping = names_and_mapping(classes, model, count)
    if mapping and set(mapping) != set(map(str, range(count))):
        raise InputError("Images without labels need no mapping. List the model's classes in order.")
    return files.read_all(sizes.framing_for(model, shape, white_level)), Matching.of(model, count, names).names


def relabelled(data: Data, model: nn.Module, classes: Classes | None = None) -> Data:
    """Match the classes of a named data set to those of a model, which may have them in another order.

    Args:
        data: A data set from `load`.
        model: The model.
        classes: The model's class names in order, or a mapping from the data's labels to the model's class names or
            indices.

    Returns:
        The data, with the model's class indices as its labels.

    Raises:
        InputError: The model takes images of another shape, or does not have the data's classes.
    """
    if (shape := sizes.shape_of(model) or data.shape) != data.shape:
        raise InputError(f"The network takes images of shape {shape}, but {data.name} has {data.shape}.")
    count = sizes.count_classes(
        model, data.shape, None if isinstance(classes, Mapping) else len(classes or data.classes)
    )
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
