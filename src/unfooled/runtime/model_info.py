"""What is known about a model, apart from how it is run."""

from itertools import chain
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from unfooled.runtime.devices import multiplies_in_tf32, precision_of

HALF_ROUNDING = 2e-2  # `ModelInfo.rounding` of a model that computes in 16-bit floats or 8-bit integers
TF32_ROUNDING = 2e-3


class ModelInfo(BaseModel):
    """A model's description. `of` reads it off the weights, and the audit's diagnosis measures the rest.

    Attributes:
        gives: The most that an attacker can get from the model as it is.
        precision: The name of the float type of the images that it takes, if it has weights that tell.
        rounding: The share of their size by which its scores may differ at another batch size.
        random: Its scores vary from run to run.
        independent_draws: Copies of an image in one batch were seen to get independent draws.
        batch_independent: An image's scores were seen not to depend on the rest of its batch.
    """

    model_config = ConfigDict(frozen=True)

    gives: Literal["gradients", "scores", "decisions"] = "gradients"
    precision: str | None = None
    rounding: float = 3e-5
    random: bool = False
    independent_draws: bool = False
    batch_independent: bool = False

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> Self:
        """What the weights of `model` tell, if it runs on `device`."""
        dtype = precision_of(model)
        info = cls(precision=None if dtype is None else str(dtype).removeprefix("torch."))
        if dtype in (torch.float16, torch.bfloat16) or any(
            vars(m).get("rounding") == HALF_ROUNDING for m in model.modules()
        ):
            return info.updated(rounding=HALF_ROUNDING)
        if device.type == "cuda" and dtype != torch.float64:  # TF32 keeps 10 bits; convolutions use it by default
            convolves = dtype is None or any(weight.ndim > 2 for weight in chain(model.parameters(), model.buffers()))
            if convolves or multiplies_in_tf32():
                return info.updated(rounding=TF32_ROUNDING)
        return info

    @property
    def dtype(self) -> torch.dtype | None:
        return getattr(torch, self.precision) if self.precision else None

    def updated(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
