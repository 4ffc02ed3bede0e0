"""Typed records that are stored as JSON with a format version."""

from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from unfooled.errors import InputError
from unfooled.files import PathLike


class Versioned(BaseModel):
    NEWEST: ClassVar[int] = 1

    format_version: int = 1

    @classmethod
    def parse(cls, text: str | bytes, source: PathLike) -> Self:
        """Read the record, or say what is wrong with the file `source` that it came from."""
        try:
            version = Versioned.model_validate_json(text).format_version
            if version > cls.NEWEST:
                raise InputError(
                    f"{source} has format version {version}, and this unfooled reads up to {cls.NEWEST}. Upgrade it."
                )
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "content"
            raise InputError(
                f"{source} is damaged, or was not written by unfooled ({where}: {first['msg']})."
            ) from error
