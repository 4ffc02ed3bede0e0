"""Names as people spell them: of classes, of columns, and of splits."""

import re
import unicodedata

SPLIT_WORDS = {  # those of Hugging Face's data sets, and Pascal VOC's trainval
    "train": ("train", "training", "trainval"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_ENDING = re.compile(r"(set|data|dataset|image|img|split|dir)s?$")


def exact(name: str) -> str:
    """A name, however its accents are encoded."""
    return unicodedata.normalize("NFC", name)


def plain(name: str) -> str:
    """A name without the differences that people often don't mean: letter case, spacing, and a number's zeros."""
    name = re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
    return str(int(number[1])) if (number := re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", name)) else name


def words(name: str) -> list[str]:
    """The runs of letters in `name`, in lower case. A capital after a small letter begins a new one."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).casefold())


def split_of_word(word: str) -> str | None:
    return next((split for split, known in SPLIT_WORDS.items() if _ENDING.sub("", word) in known), None)


def split_named(name: str) -> str | None:
    """The split that `name` stands for, such as "test" for `seg_test`, `TestSet` or `test-00000-of-00002`."""
    splits = set(filter(None, map(split_of_word, words(name))))
    return "train" if "train" in splits else splits.pop() if len(splits) == 1 else None


def printable(name: object) -> str:
    """A file's name as text, even if it is not valid in the system's encoding."""
    return str(name).encode(errors="replace").decode()
