"""Choosing among the splits that a reader has found. If the choice is unclear, an error asks the user."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from unfooled.data.collection import Collection, UnlabelledError
from unfooled.data.names import plain, split_named, words
from unfooled.errors import InputError

Splits = dict[str | None, Callable[[], Collection]]  # by their own names; None is data that is in no split
NO_SPLITS = "none"  # as a split's name, it turns off the search for splits


@dataclass(frozen=True)
class Reading:
    """What the user has said about the data's layout."""

    split: str | None = None
    label_column: str | None = None

    @property
    def finds_splits(self) -> bool:
        return self.split is None or plain(self.split) != NO_SPLITS


def splits_in_paths(paths: Sequence[str], labels: Sequence[str]) -> list[str | None] | None:
    """Each image's split, if the folders in the `paths` divide them into splits, or a class's file names do."""

    @cache
    def by_folder(folder: str, label: str) -> str | None:
        parts = (part for part in reversed(PurePosixPath(folder).parts) if plain(part) != plain(label))
        return next(filter(split_named, parts), None)  # but a class may be called "train", or "test tube"

    @cache
    def by_name(letters: str, label: str) -> str | None:
        return split_named(" ".join(word for word in words(letters) if word not in words(label)))

    parts = [path.replace("\\", "/").rpartition("/") for path in paths]
    found = [by_folder(folder, label) for (folder, _, _), label in zip(parts, labels, strict=True)]
    if len({name and split_named(name) for name in set(found)}) > 1:
        return found
    found = [by_name(re.sub(r"\d+", " ", file), label) for (_, _, file), label in zip(parts, labels, strict=True)]
    kinds = {(label, name) for label, name in zip(labels, found, strict=True) if name}
    return found if len(kinds) > len({label for label, _ in kinds}) else None


def kinds_of(splits: Splits) -> dict[str | None, list[str | None]]:
    """The names of the splits, under "train", "validation" and "test"; the rest are under None."""
    kinds: dict[str | None, list[str | None]] = {}
    for name in splits:
        kinds.setdefault(name and split_named(name), []).append(name)
    tests = kinds.get("test", [])
    evaluations = [name for name in tests if "eval" in str(name).casefold()]
    if evaluations and len(evaluations) < len(tests):  # beside a test split, `eval` is for validation
        kinds["test"] = [name for name in tests if name not in evaluations]
        kinds.setdefault("validation", evaluations)
    return kinds


def _listed(names: Sequence[str | None]) -> str:
    return ", ".join(repr(name) for name in names if name)


def only(kind: str | None, names: Sequence[str | None], path: Path) -> str | None:
    if len(names) > 1:
        raise InputError(
            f"{path} has several {kind} splits: {_listed(names)}. Choose one with --split, or name it as the data."
        )
    return names[0]


def named(splits: Splits, split: str, path: Path) -> str | None:
    """The split that the user asked for, by its own name or by its kind."""
    if plain(split) == NO_SPLITS and None in splits:
        return None
    names: list[str | None] = [name for name in splits if name == split]
    names = names or [name for name in splits if name and plain(name) == plain(split)]
    if not (names := names or kinds_of(splits).get(split_named(split) or split, [])):
        undivided = "It is not divided into splits, so leave --split out."
        has = f"It has: {_listed(list(splits))}." if any(splits) else undivided
        raise InputError(f"{path} has no split {split!r}. {has}")
    return only(split, names, path)


def for_testing(splits: Splits, split: str | None, path: Path) -> tuple[str | None, Collection]:
    """The split that was asked for; or else the test split, the validation split, or data that has no splits."""
    if split is not None:
        return (name := named(splits, split, path)), splits[name]()
    if list(splits) == [None]:
        return None, splits[None]()
    kinds, cause = kinds_of(splits), f"{path} has no test or validation split, only {_listed(list(splits))}."
    for kind in (kind for kind in ("test", "validation") if kind in kinds):
        try:
            return (name := only(kind, kinds[kind], path)), splits[name]()
        except UnlabelledError as error:
            cause = f"The {kind} split can't be used: {error}"
    message = f"{cause} Choose a split with --split."
    if "train" in kinds:
        message += f" --split {kinds['train'][0]} takes the training images, on which a model looks better than it is."
    raise InputError(message)


def for_training(splits: Splits, split: str | None, path: Path) -> dict[str, Collection]:
    """The training split and, where they exist and have labels, the validation and test splits."""
    kinds = kinds_of(splits)
    if split is None and "train" not in kinds and list(splits) != [None]:
        raise InputError(f"{path} has no training split, only {_listed(list(splits))}. Choose one with --split.")
    train = only("training", kinds.get("train", [None]), path) if split is None else named(splits, split, path)
    found = {"train": splits[train]()}
    for kind in "validation", "test":
        if len(names := [name for name in kinds.get(kind, []) if name != train]) == 1:
            with suppress(UnlabelledError):
                found[kind] = splits[names[0]]()
    return found
