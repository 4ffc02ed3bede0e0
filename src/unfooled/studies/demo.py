"""The demo: a network that looks robust under its paper's attack, and the audit that shows it is not."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import unfooled as uf
from unfooled.reporting.wording import percent
from unfooled.runtime.devices import pick_device
from unfooled.runtime.files import claim_folder, write_atomically

THREAT, SMALLER_RADII = uf.Linf(0.3), (0.05, 0.1, 0.15, 0.2)
PLAIN, ALIGNED = "Backpropagation", "Feedback alignment"
FOLDERS = {PLAIN: "backpropagation", ALIGNED: "feedback-alignment"}
# Adam with no weight decay and no augmentation, as in the paper.
RECIPE: dict[str, Any] = {"epochs": 20, "batch_size": 128, "learning_rate": 2e-3, "weight_decay": 0, "augment": False}


@dataclass(frozen=True)
class Demo:
    """Each network's audit, and its accuracy under the paper's attack, by the name of its training rule."""

    reports: dict[str, uf.Report] = field(default_factory=dict)
    paper_accuracy: dict[str, float] = field(default_factory=dict)

    @property
    def headline(self) -> str:
        """The result in two sentences."""
        seeming, real = percent(self.paper_accuracy[ALIGNED]), percent(self.reports[ALIGNED].robust_accuracy)
        return f"Feedback alignment looks {seeming} robust. The audit finds {real}."

    def rows(self) -> list[tuple[str, ...]]:
        """Make the table of accuracies, with a column for each network."""
        return [
            ("With no attack", *(percent(report.clean_accuracy) for report in self.reports.values())),
            ("Under the paper's attack", *map(percent, self.paper_accuracy.values())),
            ("Under the audit", *(percent(report.robust_accuracy) for report in self.reports.values())),
        ]


def run(out: Path, *, seed: int = 0, device: str | None = None) -> Demo:
    """Train, attack and audit both networks. `out` gets `report.html`, and a folder for each network."""
    place = pick_device(device)
    claim_folder(out, "demo")
    data, demo = uf.data.load("mnist-5k"), Demo()
    images, labels = data.test.images, data.test.labels
    for name, folder in FOLDERS.items():
        print(f"Training a network by {name.lower()}, then attacking it")
        net = uf.models.build("cnn", seed=seed)
        if name == ALIGNED:
            uf.feedback.convert(net, "fa", seed=seed)
        uf.train(net, data, **RECIPE, seed=seed, device=place, out=out / folder / "net.safetensors")
        with uf.feedback.false_gradients(net) if name == ALIGNED else nullcontext():
            fooled = uf.attacks.FGSM()(net, images, labels, THREAT).success
        report = uf.audit(net, images, labels, [*map(uf.Linf, SMALLER_RADII), THREAT], seed=seed, progress=True)
        report.model_name, report.data_name = f"the {name.lower()} network", data.name
        report.save(out / folder)
        write_atomically(out / folder / "report.html", uf.reporting.audit_page(report).encode())
        demo.reports[name], demo.paper_accuracy[name] = report, 1 - float(fooled.double().mean())
    values = {"aligned": demo.reports[ALIGNED], "paper_accuracy": demo.paper_accuracy[ALIGNED], "folders": FOLDERS}
    write_atomically(out / "report.html", uf.reporting.render("demo.html", demo=demo, **values).encode())
    return demo
