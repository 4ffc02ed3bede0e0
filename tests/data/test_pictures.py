import numpy as np
import pytest
import torch
from PIL import Image

import unfooled as uf

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("RGB", "PNG"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "tiff")]
)
def test_modes_read_alike(tmp_path, mode, suffix):
    Image.fromarray(GREY).convert(mode).save(path := tmp_path / f"image.{suffix}")
    for channels in 1, 3:
        assert torch.equal(uf.data.read_images([path], (channels, 6, 8))[0], torch.tensor(GREY).expand(channels, 6, 8))


def test_sixteen_bits_and_exif_rotation(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "turned.png", exif=exif)
    for image in uf.data.read_images([tmp_path / "deep.png", tmp_path / "turned.png"], (1, 6, 8)):
        assert torch.equal(image[0], torch.tensor(GREY))


def test_broken_and_huge_files_are_named(tmp_path):
    (tmp_path / "broken.png").write_text("<html>")
    Image.new("1", (10_000, 10_000)).save(tmp_path / "huge.png")
    for name in "broken.png", "huge.png", "absent.png":
        with pytest.raises(uf.InputError, match=name):
            uf.data.read_images([tmp_path / name], (1, 6, 8))
