"""A plain function as a model, whether it works on tensors or on NumPy arrays."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from unfooled.errors import InputError
from unfooled.runtime.failures import ModelError, model_may_fail
from unfooled.runtime.outputs import rows_of

Form = Literal["tensors", "detached tensors", "arrays"]


class Called(nn.Module):
    """`function` as a module. Its first call finds out in which `form` the function takes its images."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function, self.training = function, False
        self.form: Form | None = None
        self.class_names = getattr(function, "class_names", None)

    def _call(self, form: Form, x: Tensor) -> Any:
        given = x if form == "tensors" else x.detach()
        return self.function(given.cpu().numpy() if form == "arrays" else given)

    def _find_form(self, x: Tensor) -> Form:
        """Tensors if it gives tensors for them, since those may carry a gradient; else arrays, if it takes them."""
        forms: tuple[Form, ...] = "detached tensors", "arrays"
        errors: dict[Form, Exception] = {}
        for form in forms:
            with model_may_fail() as failures, warnings.catch_warnings(action="ignore"):
                rows_of(output := self._call(form, x.detach().clone()), len(x))
                if form == "arrays":
                    return form
                if any(isinstance(each, Tensor) for each in (getattr(output, "logits", None), *tree_leaves(output))):
                    return "tensors" if self._allows_gradient(x) else form
            errors |= {form: failures[0]} if failures else {}
        if "detached tensors" not in errors:
            return "detached tensors"
        if unreadable := [error for error in errors.values() if isinstance(error, InputError)]:
            raise unreadable[0]
        causes = "; ".join(f"on {form}, with {type(error).__name__}: {error}" for form, error in errors.items())
        raise ModelError(f"The model failed {causes}")

    def _allows_gradient(self, x: Tensor) -> bool:
        with model_may_fail() as failures, torch.enable_grad():
            self.function(x.detach().clone().requires_grad_().clone())
        return not failures

    def forward(self, x: Tensor) -> Tensor:
        self.form = self.form or self._find_form(x)
        return rows_of(self._call(self.form, x), len(x)).to(x.device)
