import json

import numpy as np
import pytest
import torch
from PIL import Image

import unfooled as uf
from unfooled.cli import main

transformers = pytest.importorskip("transformers")
NAMES = {0: "tabby, tabby cat", 1: "espresso", 2: "beagle"}
PROCESSORS = {
    "ConvNextImageProcessor": {"size": {"shortest_edge": 32}, "crop_pct": 0.875},
    "ViTImageProcessor": {"size": {"height": 32, "width": 32}},
    "BitImageProcessor": {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}},
    "MobileViTImageProcessor": {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}},
}


def saved(folder, processor="ViTImageProcessor", kind="ResNetForImageClassification"):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label=NAMES)
    getattr(transformers, kind)(config).save_pretrained(folder)
    getattr(transformers, processor)(**PROCESSORS[processor]).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number, size in enumerate([(50, 71), (93, 40), (20, 20), (64, 67)] * 3):
        (path := folder / ["tabby", "espresso", "beagle"][number % 3] / f"{number}.jpg").parent.mkdir(exist_ok=True)
        Image.fromarray(chance.integers(256, size=(*size, 3), dtype=np.uint8)).save(path)
    return folder


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_scores_are_those_of_the_pipeline(processor, photos, tmp_path):
    model, paths = uf.open_model(saved(tmp_path, processor)), sorted(photos.glob("*/*"))
    scores = uf.predict(model, uf.data.read_files(paths, model)[0]).softmax(1)
    pipeline = transformers.pipeline("image-classification", str(tmp_path), device="cpu")
    for row, answers in zip(scores.tolist(), pipeline(list(map(str, paths))), strict=True):
        assert dict(zip(NAMES.values(), row, strict=True)) == pytest.approx(
            {a["label"]: a["score"] for a in answers}, abs=1e-5
        )


def test_a_folder_is_audited_with_no_other_option_and_is_trained_further(photos, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "audit",
                str(saved(tmp_path / "net")),
                "--data",
                str(photos),
                "--eps",
                "1/255",
                "--out",
                str(tmp_path / "out"),
            ]
        )
    assert uf.Report.load(tmp_path / "out").labels.tolist() == [2] * 4 + [1] * 4 + [0] * 4
    out = tmp_path / "more.safetensors"
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--model", f"hf:{tmp_path / 'net'}", "--data", str(photos), "--steps", "2", "--out", str(out)])
    assert uf.open_model(tmp_path / "net", weights=out).class_names == ("beagle", "espresso", "tabby")


def test_a_folders_code_is_never_run_and_a_missing_head_is_refused(tmp_path):
    config = json.loads((path := saved(tmp_path / "remote") / "config.json").read_text())
    code = {"AutoConfig": "mine.Config", "AutoModelForImageClassification": "mine.Model"}
    path.write_text(json.dumps(config | {"model_type": "mine", "auto_map": code}))
    (path.parent / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(uf.InputError, match="custom code"):
        uf.open_model(path.parent)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(uf.InputError, match="no trained weights for classifier"):
        uf.open_model(saved(tmp_path / "headless", kind="ResNetModel"))
