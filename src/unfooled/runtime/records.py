"""Typed records that are stored as JSON with a format version, and digests that tell two runs apart."""

import hashlib
from collections.abc import Iterable
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError
from torch import Tensor

from unfooled.errors import InputError
from unfooled.runtime.files import PathLike
from unfooled.runtime.storage import raw


def digest(tensors: Iterable[Tensor], text: str = "") -> str:
    state = hashlib.sha256(text.encode())
    for tensor in tensors:
        state.update(raw(tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()))
    return state.hexdigest()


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
            problem = f"{'.'.join(map(str, first['loc'])) or 'content'}: {first['msg']}"
            raise InputError(f"{source} is damaged, or was not written by unfooled ({problem}).") from error
