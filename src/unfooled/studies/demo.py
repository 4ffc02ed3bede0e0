"""The demo: a network that looks robust under its paper's attack, and the audit that shows it is not."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import unfooled as uf
from unfooled.reporting.wording import percent
from unfooled.runtime.files import write_atomically

THREAT = uf.Linf(0.3)
RECIPE: dict[str, Any] = {  # plain Adam on plain images, as in the paper
    "epochs": 20,
    "batch_size": 128,
    "learning_rate": 2e-3,
    "weight_decay": 0,
    "augment": False,
}
RADII = (0.05, 0.1, 0.15, 0.2)


@dataclass(frozen=True)
class Network:
    name: str
    folder: str
    paper_accuracy: float
    report: uf.Report


@dataclass(frozen=True)
class Demo:
    plain: Network
    aligned: Network

    @property
    def networks(self) -> tuple[Network, Network]:
        return self.plain, self.aligned

    @property
    def reports(self) -> dict[str, uf.Report]:
        return {network.name: network.report for network in self.networks}

    @property
    def headline(self) -> str:
        seeming, real = percent(self.aligned.paper_accuracy), percent(self.aligned.report.robust_accuracy)
        return f"Feedback alignment looks {seeming} robust. The audit finds {real}."

    def rows(self) -> list[tuple[str, ...]]:
        return [
            ("With no attack", *(percent(network.report.clean_accuracy) for network in self.networks)),
            ("Under the paper's attack", *(percent(network.paper_accuracy) for network in self.networks)),
            ("Under the audit", *(percent(network.report.robust_accuracy) for network in self.networks)),
        ]


def run(out: Path, *, seed: int = 0, device: str | None = None, say: Callable[[str], None] = print) -> Demo:
    """Train, attack and audit both networks. `out` gets `report.html`, and a folder for each network."""
    data = uf.data.load("mnist-5k")
    images, labels = data.test.images, data.test.labels

    def study(name: str, rule: str | None) -> Network:
        say(f"Training a network by {name.lower()}, then attacking it")
        net, folder = uf.models.build("cnn", seed=seed), name.lower().replace(" ", "-")
        if rule:
            uf.feedback.convert(net, rule, seed=seed)
        uf.train(net, data, **RECIPE, seed=seed, device=device, out=out / folder / "net.safetensors")
        with uf.feedback.false_gradients(net) if rule else nullcontext():
            fooled = uf.attacks.FGSM()(net, images, labels, THREAT).success
        report = uf.audit(net, images, labels, [*map(uf.Linf, RADII), THREAT], seed=seed, progress=True)
        report.model_name, report.data_name = f"the {name.lower()} network", data.name
        report.save(out / folder)
        write_atomically(out / folder / "report.html", uf.reporting.audit_page(report).encode())
        return Network(name, folder, 1 - float(fooled.double().mean()), report)

    demo = Demo(study("Backpropagation", None), study("Feedback alignment", "fa"))
    write_atomically(out / "report.html", uf.reporting.render("demo.html", demo=demo).encode())
    return demo
