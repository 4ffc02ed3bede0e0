"""Which of a model's classes each of the data's labels stands for."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from unfooled.data.collection import Collection
from unfooled.data.names import exact, plain
from unfooled.data.tables import read_text
from unfooled.errors import InputError
from unfooled.runtime.files import PathLike
from unfooled.runtime.prediction import class_names_of

Classes = Sequence[str] | Mapping[str, int | str]
REMEDY = (
    'Give --classes a JSON file such as {"cat": 281, "dog": "beagle"}, or a file with the model\'s classes in order.'
)


def read_classes(path: PathLike) -> Classes:
    """Read a file that names a model's classes, or that maps the data's labels to them.

    Args:
        path: A text file with a name on each line, a JSON list of names, a JSON mapping from labels to class names or
            indices, or a Hugging Face `config.json` with `id2label`.

    Returns:
        A list or a dict, which `read` takes as its `classes`.

    Raises:
        InputError: The file is empty, is not valid JSON, or holds other things than names and whole numbers.
    """
    text = read_text(Path(path)).strip()
    if not text:
        raise InputError(f"{path} is empty. {REMEDY}")
    if not text.startswith(("{", "[")):
        return [line.strip() for line in text.splitlines() if line.strip()]
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if isinstance(found, dict) and isinstance(found.get("id2label"), dict):
        found = found["id2label"]
    if not all(type(value) in (str, int) for value in (found.values() if isinstance(found, dict) else found)):
        raise InputError(f"{path} may hold only names and whole numbers. {REMEDY}")
    return found if isinstance(found, dict) else list(map(str, found))


def names_and_mapping(
    classes: Classes | None, model: object, count: int
) -> tuple[Sequence[str] | None, Mapping[str, int | str] | None]:
    """What `classes` is: the model's classes in order, or a mapping from labels to them.

    A dict from each of the `count` indices to a name, as `id2label` is, lists the classes, unless the model knows those
    names itself. It then maps labels that are numbers to them.
    """
    if not isinstance(classes, Mapping):
        return classes, None
    given = {str(label): target for label, target in classes.items()}
    if set(given) == set(map(str, range(count))) and all(isinstance(name, str) for name in given.values()):
        names = [str(given[str(index)]) for index in range(count)]
        if not all(map(Matching.of(model, count).knows, names)):
            return names, None
    return None, given


def distinct(collections: Sequence[Collection]) -> list[str]:
    """The data's classes: in its own order if it states one, and otherwise by number or by name.

    Two spellings are one class, such as `Cat` in one split and `cat` in another, unless some split has both.
    """
    own = [dict.fromkeys(map(exact, [*each.classes, *dict.fromkeys(each.labels)])) for each in collections]
    ambiguous = {key for names in own for key, count in Counter(map(plain, names)).items() if count > 1}
    stated = [exact(name) for each in collections for name in each.classes]
    first, known = dict[tuple[str, str], str](), set(stated)
    for name in *stated, *sorted({name for names in own for name in names}, key=_sorting):
        key = plain(name)
        bare_number = key.isdecimal() and key not in ambiguous and name not in known
        first.setdefault((key, name if key in ambiguous else ""), key if bare_number else name)
    return list(first.values())


def _sorting(name: str) -> tuple[bool, int, str, str]:
    key = plain(name)
    return not key.isdecimal(), int(key) if key.isdecimal() else 0, key, name


class Matching:
    """Finds a label among a model's `count` classes: by its name, by one of its `aliases`, or as an index.

    An exact spelling comes before one that differs in letter case or spacing.
    """

    def __init__(self, count: int, names: Sequence[str] | None, aliases: Sequence[Sequence[str]] | None = None) -> None:
        if names is not None and len(names) != count:
            raise InputError(f"There are {len(names)} class names, but the model has {count} classes.")
        self.count, self.names = count, names
        whole = [[name] for name in names or ()]
        parts = [[*map(str.strip, name.split(",")), *(aliases[n] if aliases else ())] for n, [name] in enumerate(whole)]
        self.tables = [(spell, _table(each, spell)) for spell in (exact, plain) for each in (whole, parts)]
        # Where the names are numbers, another number is a class that the model does not have.
        self.numbered = any(plain(name).isdecimal() for name in names or ())

    @classmethod
    def of(cls, model: object, count: int, names: Sequence[str] | None = None) -> Matching:
        """For `model`'s own classes, unless `names` take their place."""
        own, aliases = class_names_of(model), getattr(model, "class_aliases", ())
        # A network may have more outputs than it was trained to use.
        padded = own and [*own, *map(str, range(len(own), count))]
        return cls(count, names or padded, aliases if len(aliases) == count else None)

    def _named(self, name: str) -> list[int]:
        return next((table[spell(name)] for spell, table in self.tables if spell(name) in table), [])

    def knows(self, name: str) -> bool:
        return bool(self._named(name))

    def find(self, label: str | int) -> int:
        key, found = plain(str(label)), self._named(label) if isinstance(label, str) else []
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
        close = get_close_matches(key, self.tables[-1][1], 3)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"Its first are {list(self.names[:3])}."
        raise InputError(f"The model has no class {label!r}. {hint} {REMEDY}")

    def indices(self, labels: Sequence[str], mapping: Mapping[str, int | str] | None = None) -> list[int]:
        """Each label's class. Two that differ only in spelling may share one only if `mapping` says so."""
        own = dict.fromkeys(map(exact, set(labels)))
        given = {exact(label): target for label, target in (mapping or {}).items()}
        respelled = _table([[label] for label in given], plain)  # for a label that the mapping spells in another way
        found, first = {}, dict[tuple[str, int], str]()
        for label in sorted(own):
            others = [key for n in respelled.get(plain(label), []) if (key := list(given)[n]) not in own]
            found[label] = self.find(given.get(label, given[others[0]] if len(others) == 1 else label))
            other = first.setdefault((plain(label), found[label]), label)
            if other != label and not (label in given or other in given):
                raise InputError(
                    f"The labels {other!r} and {label!r} would both be the model's class {found[label]}. If they are "
                    f"one class, spell them alike. {REMEDY}"
                )
        by_spelling = {label: found[exact(label)] for label in set(labels)}
        return [by_spelling[label] for label in labels]


def _table(names: Sequence[Sequence[str]], spell: Callable[[str], str]) -> dict[str, list[int]]:
    """From each spelling to the positions in `names` that have it."""
    table: dict[str, list[int]] = {}
    for index, own in enumerate(names):
        for name in set(map(spell, own)):
            table.setdefault(name, []).append(index)
    return table
