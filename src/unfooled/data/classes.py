"""Which of a model's classes each of the data's labels stands for."""

import json
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from unfooled.data.collection import Collection, plain
from unfooled.data.tables import read_text
from unfooled.errors import InputError
from unfooled.files import PathLike

Classes = Sequence[str] | Mapping[str, int | str]
REMEDY = (
    'Give --classes a JSON file such as {"cat": 281, "dog": "beagle"}, or a file with the model\'s classes in order.'
)


def read_classes(path: PathLike) -> Classes:
    """A JSON mapping from labels to classes, or the model's classes as a JSON list or with one on each line."""
    text = read_text(Path(path)).strip()
    if not text.startswith(("{", "[")):
        return [line.strip() for line in text.splitlines() if line.strip()]
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not all(type(value) in (str, int) for value in (found.values() if isinstance(found, dict) else found)):
        raise InputError(f"{path} may hold only names and whole numbers. {REMEDY}")
    return found if isinstance(found, dict) else list(map(str, found))


def distinct(collections: Sequence[Collection]) -> list[str]:
    """The data's classes: in its own order if it states one, and otherwise by number or by name."""
    stated = [name for each in collections for name in each.classes]
    spellings = {plain(name): name for each in collections for name in dict.fromkeys(each.labels)}
    others = sorted(spellings, key=lambda key: (not key.isdecimal(), int(key) if key.isdecimal() else 0, key))
    ordered = [*stated, *(key if key.isdecimal() else spellings[key] for key in others)]
    first = {plain(name): name for name in reversed(ordered)}
    return [first[key] for key in dict.fromkeys(map(plain, ordered))]


class Matching:
    """Finds a label among a model's `count` classes: by its whole name, by one of its `aliases`, or as an index."""

    def __init__(self, count: int, names: Sequence[str] | None, aliases: Sequence[Sequence[str]] | None = None) -> None:
        if names is not None and len(names) != count:
            raise InputError(f"There are {len(names)} class names, but the model has {count} classes.")
        self.count, self.names = count, names
        self.tables: list[dict[str, list[int]]] = [{}, {}]
        for index, name in enumerate(names or ()):
            self.tables[0].setdefault(plain(name), []).append(index)
            for alias in {plain(alias) for alias in (*name.split(","), *(aliases[index] if aliases else ()))}:
                self.tables[1].setdefault(alias, []).append(index)
        # Where the names are numbers, another number is a class that the model does not have.
        self.numbered = any(name.isdecimal() for name in self.tables[0])

    @classmethod
    def of(cls, model: object, count: int, names: Sequence[str] | None = None) -> "Matching":
        """For `model`'s own classes, unless `names` take their place."""
        own, aliases = getattr(model, "class_names", None), getattr(model, "class_aliases", ())
        # A network may have more outputs than it was trained to use.
        own = own and [*own, *map(str, range(len(own), count))]
        return cls(count, names or own, aliases if len(aliases) == count else None)

    def knows(self, name: str) -> bool:
        return any(plain(name) in table for table in self.tables)

    def find(self, label: str | int) -> int:
        key = plain(str(label))
        found = next((table[key] for table in self.tables if key in table), []) if isinstance(label, str) else []
        if len(found) > 1:
            raise InputError(f"{label!r} could be the model's class {' or '.join(map(str, found))}. {REMEDY}")
        if found:
            return found[0]
        if key.removeprefix("-").isdecimal() and not (self.numbered and isinstance(label, str)):
            if not 0 <= int(key) < self.count:
                raise InputError(f"There is a label {key}, but the model's classes are 0 to {self.count - 1}. {REMEDY}")
            return int(key)
        if self.names is None:
            raise InputError(f"The model does not name its {self.count} classes, so {label!r} can't be found. {REMEDY}")
        close = get_close_matches(key, self.tables[1], 3)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"Its first are {list(self.names[:3])}."
        raise InputError(f"The model has no class {label!r}. {hint} {REMEDY}")

    def indices(self, labels: Sequence[str], mapping: Mapping[str, int | str] | None = None) -> list[int]:
        given = {plain(label): target for label, target in (mapping or {}).items()}
        found = {label: self.find(given.get(plain(label), label)) for label in dict.fromkeys(labels)}
        return [found[label] for label in labels]
