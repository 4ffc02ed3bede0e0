"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.sources import ModelOptions


def export(
    model: options.Model,
    loading: ModelOptions,
    out: Annotated[Path, Option(help="An .onnx file or, for a plain state_dict, a .pt, .pth or .safetensors file.")],
    size: Annotated[str | None, Option(help="For ONNX, if the model does not know it: 224, or HEIGHTxWIDTH.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a model as ONNX, or as weights that its own class loads."""
    from unfooled.data import sizes

    options.require_distinct(out=out, model=model, weights=loading.weights)
    options.require_free(out, overwrite)
    net, sides = loading.open(model), options.sides(size)
    uf.export(net, out, shape=sides and sizes.probe(net, sizes.shape_for([(3, *sides)], net, sides))[0])
    print(f"Saved {out}")
