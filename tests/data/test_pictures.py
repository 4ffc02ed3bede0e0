import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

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


def read(folder, **options):
    return uf.data.read(folder, **options).split().images[0, 0] * 255


@pytest.mark.parametrize(
    ("name", "values", "white"),
    [
        ("12.png", (GREY / 255 * 4095).round().astype(np.uint16), 4095),
        ("12.tif", (GREY / 255 * 4095).round().astype(np.uint16), 4095),
        ("32.tif", GREY.astype(np.int32), 255),
        ("float.tif", GREY.astype(np.float32), 255),
        ("12.npz", (GREY / 255 * 4095).round().astype(np.uint16), 4095),
        ("float.npz", GREY.astype(np.float32), 255),
        ("51.npz", GREY // 10, 25.5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_scale_is_refused_and_a_white_level_settles_it(tmp_path, name, values, white):
    (tmp_path / "cat").mkdir()
    if name.endswith("npz"):
        np.savez(path := tmp_path / name, x=values[None], y=[0])
    else:
        Image.fromarray(values).save((path := tmp_path) / "cat" / name)
    with pytest.raises(uf.InputError, match="--white-level"):
        read(path)
    assert (read(path, white_level=white) - torch.tensor(GREY)).abs().max() <= (5.01 if white == 25.5 else 0.1)


def test_an_array_of_zeros_and_ones_is_not_read_as_black(tmp_path):
    np.savez(path := tmp_path / "bits.npz", x=(GREY > 99).astype(int)[None], y=[0])
    with pytest.raises(uf.InputError, match="--white-level, such as 1"):
        read(path)
    assert torch.equal(read(path, white_level=1), 255.0 * torch.tensor(GREY > 99))


def test_a_dark_image_among_those_that_use_sixteen_bits_stays_dark(tmp_path):
    (tmp_path / "cat").mkdir()
    for name, values in ("a.png", GREY // 10), ("b.png", GREY):
        Image.fromarray(values.astype(np.uint16) * 257).save(tmp_path / "cat" / name)
    assert torch.equal(read(tmp_path).round(), torch.tensor(GREY // 10).float())


def test_twelve_bits_in_a_colour_png_are_refused(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + (row.repeat(3).astype(np.uint16) * 16).astype(">u2").tobytes() for row in GREY)
    chunks = (
        chunk(b"IHDR", struct.pack(">2I5B", 8, 6, 16, 2, 0, 0, 0)),
        chunk(b"IDAT", zlib.compress(rows)),
        chunk(b"IEND", b""),
    )
    (path := tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    for white, message in (None, "unclear which is white"), (4095, "Save it with 8"):
        with pytest.raises(uf.InputError, match=message):
            uf.data.read_images([path], (3, 6, 8), white_level=white)


def test_a_float_tiff_may_overshoot_by_rounding(tmp_path):
    Image.fromarray(np.full((6, 8), 1.0000002, np.float32)).save(tmp_path / "a.tif")
    assert uf.data.read_images([tmp_path / "a.tif"], (1, 6, 8)).unique().tolist() == [255]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation, suffix):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(GREY).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as file:
        expected = torch.tensor(np.array(ImageOps.exif_transpose(file)))
    assert torch.equal(uf.data.read_images([path], (1, *expected.shape))[0, 0], expected)


def test_a_turned_photograph_with_a_tag_of_the_wrong_type(tmp_path):
    orientation, resolution_as_text = (
        struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0),
        struct.pack("<HHI4s", 0x011A, 2, 3, b"72"),
    )
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.jpg", exif=exif, quality=100)
    assert (uf.data.read_images([tmp_path / "a.jpg"], (1, 6, 8))[0, 0].int() - torch.tensor(GREY)).abs().max() <= 2


def test_heic(tmp_path):
    heif, smooth = pytest.importorskip("pillow_heif"), np.arange(64, dtype=np.uint8).repeat(64).reshape(64, 64) * 3
    heif.from_pillow(Image.fromarray(smooth).convert("RGB")).save(tmp_path / "a.HEIC", quality=-1)
    assert (uf.data.read_images([tmp_path / "a.HEIC"], (1, 64, 64))[0, 0].int() - torch.tensor(smooth)).abs().max() <= 2
