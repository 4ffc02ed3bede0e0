"""Which columns of a table hold the labels and the splits. CSV and Parquet files share these rules."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unfooled.data.choosing import Reading, Splits, splits_in_paths
from unfooled.data.collection import Collection, Encoded, UnlabelledError
from unfooled.data.names import plain, split_named, split_of_word, words
from unfooled.errors import InputError

PATHS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "imagename", "image", "img")
LABELS = ("label", "finelabel", "class", "classname", "labelname", "category", "target", "classid", "labelid")
SPLITS = ("split", "subset", "set", "dataset", "partition", "usage", "phase")
MISSING = {"", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "-1", "-1.0"}
YES, NO = {"1", "true", "yes"}, {"0", "false", "no"}
Column = Callable[[str], Sequence[Any]]  # the values under a heading


def headed(headings: Sequence[str], known: Sequence[str]) -> list[str]:
    """The `headings` that are one of `known` or its plural, in the order of `known`."""
    keys = {heading: plain(heading).replace(" ", "") for heading in headings}
    return [heading for name in known for heading, key in keys.items() if key in (name, f"{name}s", f"{name}es")]


def label_heading(headings: Sequence[str], column: Column, reading: Reading, path: Path) -> str:
    """Of several columns that could hold the labels, `label` wins; the others must divide the images alike."""
    has = f"Its columns are: {', '.join(map(repr, headings))}."
    if (wanted := reading.label_column) is not None:
        if not (found := [h for h in headings if h == wanted] or [h for h in headings if plain(h) == plain(wanted)]):
            raise InputError(f"{path} has no column {wanted!r}. {has}")
        return found[0]
    if not (found := headed(headings, LABELS)):
        raise InputError(
            f"{path} needs a column of image paths or images, and one of labels, headed label or class. {has} "
            "Name that of the labels with --label-column."
        )
    for other in () if headed(found[:1], LABELS[:2]) else found[1:]:
        first, second = (list(map(str, column(heading))) for heading in (found[0], other))
        if not len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True))):
            raise InputError(
                f"In {path}, {found[0]!r} and {other!r} could each be the labels. Name one with --label-column."
            )
    return found[0]


def _splits_in(heading: str, values: Sequence[Any]) -> list[str | None] | None:
    """Each row's split if this column gives it, by name or by a flag such as `is_train`."""
    names = {value: str(value).strip() for value in set(values)}
    if (flagged := split_named(heading)) and {plain(name) for name in names.values()} <= YES | NO:
        other = "test" if flagged == "train" else "train"
        return [flagged if plain(names[value]) in YES else other for value in values]
    kinds = {
        split_of_word("".join(words(name))) or (split_named(name) if headed([heading], SPLITS) else None)
        for name in names.values()
    }
    if headed([heading], SPLITS[:1]) or len(set(filter(None, kinds))) >= (1 if headed([heading], SPLITS) else 2):
        spelled = {plain(name): name for name in sorted(names.values())}
        return [None if value is None else spelled[plain(names[value])] or None for value in values]
    return None


def split_column(headings: Sequence[str], column: Column, path: Path) -> list[str | None] | None:
    """Each row's split, from the one of these columns that is headed like it or is full of names of splits."""
    found = {heading: splits for heading in headings if (splits := _splits_in(heading, column(heading)))}
    chosen = headed(list(found), SPLITS[:1]) or list(found)
    if len({tuple(name and split_named(name) for name in found[heading]) for heading in chosen}) > 1:
        raise InputError(
            f"In {path}, the columns {' and '.join(map(repr, chosen))} divide the images into different splits. "
            "Head the right one split."
        )
    return found[chosen[0]] if chosen else None


def as_label(value: Any) -> str | None:
    """A cell as a label, or None where it is one of the usual marks for a missing one."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)) or str(value).strip() in MISSING:
        return None
    return str(int(value) if isinstance(value, bool) else value)


def divided(
    images: Encoded,
    cells: Sequence[Any],
    names: Sequence[str],
    places: Callable[[int], str],
    splits: Sequence[str | None] | None,
    reading: Reading,
    classes: Sequence[str] = (),
) -> Splits:
    """A table's rows by split. Without a column of `splits`, the images' `names` may show them.

    `cells` hold the labels, and `places` names a row in a message.
    """
    labels = [as_label(cell) or "" for cell in cells]
    is_explicit = reading.label_column or not reading.finds_splits
    if len(set(labels)) > 1 and not is_explicit and all(split_of_word(plain(label)) for label in set(labels)):
        raise InputError(
            f"{places(0)}: the labels are {', '.join(sorted(set(labels)))}, which are splits and not classes. "
            "Add a column headed label."
        )
    splits = (splits or splits_in_paths(names, labels)) if reading.finds_splits else None
    rows: dict[str | None, list[int]] = {}
    for row, split in enumerate(splits or [None] * len(labels)):
        rows.setdefault(split, []).append(row)
    if splits and None in rows and len(rows) > 1:
        raise InputError(
            f"{places(rows[None][0])} is in no split, while other images are in {', '.join(filter(None, rows))}. "
            "Put it in one, or take all the images with --split none."
        )
    if reading.split is None and (odd := [split for split in rows if split and not split_named(split)]):
        raise InputError(
            f"{places(rows[odd[0]][0])} is in the split {odd[0]!r}, which is not train, validation or test. "
            "Correct it, or choose a split with --split."
        )

    def collection(own: list[int]) -> Collection:
        if missing := [row for row in own if not labels[row]]:
            raise (UnlabelledError if len(missing) == len(own) else InputError)(f"{places(missing[0])} has no label.")
        return Collection(images, own, [labels[row] for row in own], [names[row] for row in own], classes)

    return {split: partial(collection, own) for split, own in rows.items()}
