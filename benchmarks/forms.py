"""The forms in which one network may be deployed. Each takes the network, some of its images and a scratch folder."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from pipelines import Program
from torch import Tensor, nn
from torch.jit._freeze import freeze
from torch.jit._trace import trace
from torch.utils.checkpoint import checkpoint

import unfooled as uf

Form = Callable[[nn.Module, Tensor, Path], Any]
FREE_BATCH = ({0: torch.export.Dim.DYNAMIC},)


def around(change: Callable[[nn.Module, Tensor], Any]) -> Form:
    return lambda net, *_: Program(lambda x: change(net, x), net)


def autocast(net: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return net(x)


def eight_at_a_time(net: nn.Module, x: Tensor) -> Tensor:
    return net(x.view(8, *x.shape[1:])).view(8, -1)


def pt2(net: nn.Module, x: Tensor, folder: Path) -> nn.Module:
    torch.export.save(torch.export.export(net, (x[:1],)), folder / "net.pt2")
    return uf.open_model(f"pt2:{folder / 'net.pt2'}")


def torchscript(net: nn.Module, x: Tensor, folder: Path) -> nn.Module:
    trace(net, x[:2]).save(folder / "net.pt")
    return uf.open_model(f"torchscript:{folder / 'net.pt'}")


def onnx(*, dynamo: bool, free_batch: bool) -> Form:
    def form(net: nn.Module, x: Tensor, folder: Path) -> nn.Module:
        free = {"dynamic_shapes": FREE_BATCH} if dynamo else {"dynamic_axes": {"images": [0]}}
        options = {"dynamo": dynamo, "input_names": ["images"], "verbose": False, **(free if free_batch else {})}
        torch.onnx.export(net, (x[: 1 + free_batch],), folder / "net.onnx", **options)
        return uf.open_model(folder / "net.onnx")

    return form


def like_keras(net: nn.Module, x: Tensor, folder: Path) -> nn.Module:
    """Four images at a time, with the channels last and in 0..255, and probabilities as the output."""
    model = Program(lambda x: net((x * (1 / 255)).permute(0, 3, 1, 2)).softmax(1), net)
    torch.onnx.export(model, (x[:4].permute(0, 2, 3, 1),), folder / "net.onnx", dynamo=False)
    return uf.open_model(folder / "net.onnx")


def onnx_int8(*, static: bool, **options: Any) -> Form:
    def form(net: nn.Module, x: Tensor, folder: Path) -> nn.Module:
        from onnxruntime import quantization

        class Images(quantization.CalibrationDataReader):
            batches = iter([{"images": x[:64].cpu().numpy()}])

            def get_next(self) -> Any:
                return next(self.batches, None)

        onnx(dynamo=False, free_batch=True)(net, x, folder)
        paths, settings = (folder / "net.onnx", folder / "int8.onnx"), dict(options)
        if static:
            settings["quant_format"] = quantization.QuantFormat[settings["quant_format"]]
            settings["reduce_range"] = True  # or sums of 8-bit products overflow on a CPU without VNNI
            quantization.quantize_static(*paths, Images(), activation_type=quantization.QuantType.QUInt8, **settings)
        else:
            quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
        return uf.open_model(paths[1])

    return form


def static_int8(net: nn.Module, x: Tensor, _folder: Path) -> nn.Module:
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    observed = quantize_fx.prepare_fx(deepcopy(net), get_default_qconfig_mapping(), (x[:2],))
    observed(x[:64])
    return quantize_fx.convert_fx(observed)


IN_PYTORCH: dict[str, Form] = {
    "a plain function": lambda net, *_: lambda x: net(x),
    "a function of NumPy arrays": lambda net, *_: lambda a: net(torch.from_numpy(a)).detach().numpy(),
    "compiled": lambda net, *_: torch.compile(net),
    "exported": lambda net, x, _: torch.export.export(net, (x[:2],), dynamic_shapes=FREE_BATCH).module(),
    "exported for batches of 2": lambda net, x, _: torch.export.export(net, (x[:2],)),
    "a .pt2 file for single images": pt2,
    "a TorchScript file": torchscript,
    "frozen TorchScript": lambda net, x, _: freeze(trace(net, x[:2])),
    "bfloat16, behind Normalize": lambda net, *_: nn.Sequential(
        uf.models.Normalize([0], [1]), deepcopy(net).bfloat16()
    ).eval(),
    "autocast inside forward": around(autocast),
    "reentrant checkpointing": around(lambda net, x: checkpoint(net, x, use_reentrant=True)),
    "checkpointing": around(lambda net, x: checkpoint(net, x, use_reentrant=False)),
    "a fixed batch size": around(eight_at_a_time),
    "a final squeeze": around(lambda net, x: net(x).squeeze()),
    "a tuple": around(lambda net, x: (x.mean(1), net(x))),
    "a dict": around(lambda net, x: {"out": net(x), "loss": None}),
    "(N, K, 1, 1)": around(lambda net, x: net(x)[:, :, None, None]),
}
AS_ONNX: dict[str, Form] = {
    "ONNX": onnx(dynamo=True, free_batch=True),
    "ONNX for single images": onnx(dynamo=True, free_batch=False),
    "ONNX from the older exporter": onnx(dynamo=False, free_batch=True),
    "the same for single images": onnx(dynamo=False, free_batch=False),
    "ONNX as Keras exports it": like_keras,
}
QUANTISED: dict[str, Form] = {
    "torch.ao, dynamic": lambda net, *_: torch.ao.quantization.quantize_dynamic(net, {nn.Linear}, torch.qint8),
    "torch.ao, static": static_int8,
    "ONNX, dynamic": onnx_int8(static=False),
    "ONNX, static with QDQ": onnx_int8(static=True, quant_format="QDQ", per_channel=True),
    "ONNX, static with QOperator": onnx_int8(static=True, quant_format="QOperator"),
}
