"""The audit's check of the clean result, for commands that attack or defend a model without auditing it first."""

from torch import nn

from unfooled.data import Split
from unfooled.evaluation.diagnostics.setup import check_setup, checked_count
from unfooled.runtime.adapting import adapt
from unfooled.runtime.devices import place
from unfooled.runtime.seeding import seeded
from unfooled.runtime.view import View


def setup_faults(net: nn.Module, images: Split, batch_size: int | None = None) -> list[str]:
    """Return a message for each sign that `net` lacks its weights, or expects its input in another form."""
    some = images.spread(checked_count(images.pixels.shape[1:]))
    net = adapt(net, some.pixels, batch_size)
    x = place(some.pixels[:], net)
    with seeded(0, x.device):
        checks = check_setup(net, View.of(net, x, batch_size), x, some.labels.to(x.device))
    return [each.message for each in checks if not each.passed]
