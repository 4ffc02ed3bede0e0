"""How results show themselves in a notebook, and become a pandas table."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any


class Displayed:
    """A notebook shows the value's page. `reporting` makes that, and is imported only when a notebook asks."""

    def _repr_html_(self) -> str:
        return str(import_module("unfooled.reporting.notebook").html_of(self))


def data_frame(columns: Mapping[str, Sequence[Any]]) -> Any:
    """The `columns` as a `pandas.DataFrame`."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_pandas() needs pandas. Install it with: pip install pandas") from error
    return pandas.DataFrame(columns)
