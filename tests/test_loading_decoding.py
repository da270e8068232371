"""Tests of loading/decoding.py."""

import io
import itertools
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from loading import decoding
from utils import UserError

NOISE = np.random.default_rng(0).integers(2**16, size=(16, 24, 3))


def png_of_16_bits(pixels):
    def chunk(kind, content):
        body = kind + content
        return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 24, 16, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_orientation_and_malformed_exif():
    rng = np.random.default_rng(0)
    photograph, exif = Image.fromarray(rng.integers(256, size=(8, 12, 3), dtype="u1")), Image.Exif()
    exif.update({0x010F: "maker", 0x011A: 72.0, 0x0128: 2, 0x8769: {0x9003: "today"}})
    for exif[0x0112] in range(1, 9):
        photograph.save("a.jpg", exif=exif)
        photograph.save("a.tif", tiffinfo={0x0112: exif[0x0112]})
        for name in "a.jpg", "a.tif":
            wanted = np.array(ImageOps.exif_transpose(Image.open(name)))
            assert np.array_equal(decoding.read(name).permute(1, 2, 0), wanted)
    for _ in range(300):
        damaged, file = bytearray(exif.tobytes()), io.BytesIO()
        for n in rng.integers(6, len(damaged), size=3):
            damaged[n] = rng.integers(13)
        photograph.save(file, "JPEG", exif=bytes(damaged))
        Path("b.jpg").write_bytes(file.getvalue())
        assert decoding.read("b.jpg", share=lambda *_: 1).numel() == 3 * 8 * 12


def test_colour_keeps_its_16_bits_unless_it_is_flattened():
    Path("a.png").write_bytes(png_of_16_bits(NOISE))
    tifffile.imwrite("a.tif", NOISE.astype("u2"), photometric="rgb", compression="zlib")
    for name in "a.png", "a.tif":
        assert np.array_equal((65535 * decoding.read(name)).round().permute(1, 2, 0), NOISE)
        assert np.array_equal(decoding.read(name, flatten=True).permute(1, 2, 0), NOISE >> 8)


@pytest.mark.parametrize("kind", ["u1", "u2"])
def test_an_uncompressed_grey_tiff_that_lies_on_its_side(kind):
    grey = NOISE[..., 0].astype(kind)
    Image.fromarray(grey).save("a.tif", tiffinfo={0x0112: 6})
    found = decoding.read("a.tif")[0] * (65535 if kind == "u2" else 1)
    assert np.array_equal(found.float().round(), np.rot90(grey, -1))


@pytest.mark.filterwarnings("ignore")
def test_any_tiff_is_read_right_or_refused():
    kinds, read = ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"], set()
    shapes = [("minisblack", 1), ("miniswhite", 1), ("minisblack", 2), ("rgb", 3), ("rgb", 4)]
    for kind, (how, bands), order, packing, planes in itertools.product(
        kinds, shapes, "<>", (None, "zlib"), ("contig", "separate")
    ):
        whole = np.iinfo(kind if kind[0] != "f" else "i2")
        picture = np.random.default_rng(0).integers(whole.min, whole.max, size=(bands, 16, 24))
        stored = picture if planes == "separate" else picture.transpose(1, 2, 0)
        options = {"photometric": how, "byteorder": order, "compression": packing}
        options |= {"planarconfig": planes} if bands > 1 else {}
        options |= {"extrasamples": ["unspecified"]} if bands in (2, 4) else {}
        tifffile.imwrite("a.tif", stored.squeeze().astype(kind), **options)
        try:
            found = decoding.read("a.tif").double().numpy()
        except UserError:
            continue
        wanted = -picture if how == "miniswhite" else picture
        assert found.shape == wanted.shape, (kind, options)
        assert np.corrcoef(found.ravel(), wanted.ravel())[0, 1] > 1 - 1e-9, (kind, options)
        read.add((kind, bands))
    assert read >= {("u1", 1), ("u1", 3), ("u2", 1), ("u2", 3), ("i2", 1), ("f4", 1)}


@pytest.mark.parametrize("extension", ["tif", "gif", "png", "webp"])
def test_several_pages_are_refused_unless_the_first_is_asked_for(extension):
    first, second = (Image.fromarray(NOISE[..., n].astype("u1")) for n in (0, 1))
    first.save(name := f"a.{extension}", save_all=True, append_images=[second], lossless=True)
    with pytest.raises(UserError, match=r"several pages.*--flatten"):
        decoding.read(name)
    assert np.array_equal(decoding.read(name, flatten=True)[0], first)


def test_a_thumbnail_or_a_phones_preview_is_no_page():
    image = Image.fromarray(NOISE.astype("u1"))
    image.save("a.tif", save_all=True, append_images=[image.reduce(4)])
    image.save("a.jpg", "MPO", save_all=True, append_images=[image])
    assert decoding.read("a.tif").shape == decoding.read("a.jpg").shape == (3, 16, 24)


@pytest.mark.parametrize(("inks", "background"), [([0], 255), ([255], 0), ([0, 255], 128)])
def test_a_drawing_on_transparency_is_laid_on_what_shows_it(inks, background):
    drawing = np.zeros((8, 8, 4), np.uint8)
    for row, ink in enumerate(inks):
        drawing[row] = ink, ink, ink, 255
    Image.fromarray(drawing).save("a.png")
    assert decoding.read("a.png")[0, :, 0].tolist() == inks + [background] * (8 - len(inks))
