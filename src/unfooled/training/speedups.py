"""Channels-last weights and bfloat16, for any network that is seen to give the same results with them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.modes import borrowed
from unfooled.runtime.seeding import seeded
from unfooled.training.adversarial import attack_mode
from unfooled.training.objectives import loss_and_scores

CHECKED_IMAGES = 16
SMALL_IMAGE = 128 * 128  # pixels
SCORE_TOLERANCE, GRADIENT_TOLERANCE = 0.05, 0.3  # relative L2 errors; bfloat16 typically causes 0.005 and 0.03


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it would be slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def computing(images: Tensor, *, bfloat16: bool) -> Iterator[None]:
    """Set the precision for a forward pass on such images.

    In bfloat16 on a CPU, the backward pass of flash attention is up to four times as slow as that of the plain formula
    on the few tokens of a small image.
    """
    plain = bfloat16 and images.is_cpu and images.shape[2:].numel() <= SMALL_IMAGE
    attention = sdpa_kernel(SDPBackend.MATH) if plain else nullcontext()
    with torch.autocast(images.device.type, torch.bfloat16, enabled=bfloat16), attention:
        yield


def set_layout(net: nn.Module, *, channels_last: bool) -> None:
    """Store the weights of `net` with the channels last, or in PyTorch's usual order."""
    net.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def _may_crash(module: nn.Module) -> bool:
    """Whether this is a strided 1 × 1 convolution of fewer than 16 channels.

    With the channels last and several CPU threads, its weight gradient kills the process in PyTorch 2.13. No check
    could recover from that, so it is never tried.
    """
    narrow = any(weight.shape[2:] == (1, 1) and weight.shape[1] < 16 for weight in module.parameters(recurse=False))
    return narrow and getattr(module, "stride", None) != (1, 1)


def choose_speedups(net: nn.Module, images: Tensor, labels: Tensor, *, try_bfloat16: bool) -> tuple[bool, bool]:
    """Whether channels last, and then bfloat16, leave the scores and the weights' gradients as they are."""

    def results(channels_last: bool, bfloat16: bool) -> list[Tensor]:
        """The scores and the gradients, or nothing if the network fails. Its buffers are left as they were."""
        with model_may_fail(), seeded(0, images.device), borrowed(net.train(), keep_modes=True), attack_mode(net):
            set_layout(net, channels_last=channels_last)
            with computing(images, bfloat16=bfloat16):
                loss, scores = loss_and_scores(net, images.clone(), labels)
            gradients = torch.autograd.grad(loss, [p for p in net.parameters() if p.requires_grad], allow_unused=True)
            return [scores.detach(), torch.cat([each.flatten().float() for each in gradients if each is not None])]
        return []

    def agree(found: list[Tensor]) -> bool:
        pairs = zip(found, expected, (SCORE_TOLERANCE, GRADIENT_TOLERANCE), strict=True)
        return bool(found and expected) and all((a - b).norm() <= limit * b.norm() for a, b, limit in pairs)

    expected, unsafe = results(False, False), images.is_cpu and any(map(_may_crash, net.modules()))
    channels_last = not unsafe and agree(results(True, False))
    return channels_last, try_bfloat16 and agree(results(channels_last, True))
