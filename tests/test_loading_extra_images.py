"""Tests of loading/extra_images.py."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from loading import catalogs
from loading.flags import LoadingFlags
from support import image_folder, loaded_set, save_noise, split_sizes


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask.png"),
        ("{c}/{n}.jpg", "{c}/mask_{n}.png"),
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("images/{c}/{n}.png", "masks/{c}/{n}.png"),
        ("{c}/{n}.png", "{c}_GT/{n}.png"),
        ("{c}/Imgs/{n}.jpg", "{c}/Imgs/{n}.png"),
        ("{c}/{n}.png", "{c}/{n}_m.png"),
    ],
)
def test_masks_are_not_classified(image, mask, capsys):
    for c, n in ((c, n) for c in "ab" for n in range(5)):
        save_noise(image.format(c=c, n=n))
        (path := Path("set", mask.format(c=c, n=n))).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.arange(64).reshape(8, 8) < 9 * n).save(path)
    data = loaded_set()
    assert data.spec.classes == ["a", "b"] and split_sizes(data) == {"train": 8, "test": 2}
    assert "10 masks" in capsys.readouterr().out


def test_photographs_of_face_masks_are_a_class():
    assert loaded_set(dataset=image_folder("set", ["face", "mask"])).spec.classes == [
        "face",
        "mask",
    ]


@pytest.mark.parametrize(
    ("original", "copy"),
    [("set", "set/set"), ("set", "set/old/all"), ("set/data", "set/data - Copy")],
)
def test_a_copy_of_the_set_is_no_class(original, copy, capsys):
    shutil.copytree(shutil.copytree(image_folder(original, count=5), "copy"), copy)
    data = loaded_set()
    assert data.spec.classes == ["a", "b"] and split_sizes(data) == {"train": 8, "test": 2}
    assert f"{Path(copy).parts[1]}/, which is a copy" in capsys.readouterr().out


def test_nor_is_a_flat_folder_of_smaller_copies():
    Path("set/thumbnails").mkdir(parents=True)
    for n in range(10):
        blots = Image.fromarray(np.random.default_rng(n).integers(256, size=(4, 4), dtype="u1"))
        Path("set", "ab"[n % 2]).mkdir(exist_ok=True)
        blots.resize((64, 64)).save(f"set/{'ab'[n % 2]}/{n}.png")
        blots.resize((32, 32)).save(f"set/thumbnails/{n}.jpg", quality=90)
    with pytest.raises(ValueError, match=r"--leave_out thumbnails; .* --is_class thumbnails"):
        loaded_set()
    assert loaded_set(leave_out="thumbnails").spec.classes == ["a", "b"]
    assert loaded_set(is_class="thumbnails").spec.classes == ["a", "b", "thumbnails"]


def test_parts_in_a_jig_are_no_copies_of_each_other_though_their_files_have_one_name():
    part = np.random.default_rng(0).integers(40, 200, (4, 4)).repeat(8, 0).repeat(8, 1)
    for k, (kind, n) in enumerate(itertools.product("abc", range(6))):
        Path("set", kind).mkdir(parents=True, exist_ok=True)
        noisy = part + np.random.default_rng(k).integers(-2, 3, part.shape)
        Image.fromarray(noisy.astype("u1")).save(f"set/{kind}/{n}.png")
    assert loaded_set(as_is=True).spec.classes == ["a", "b", "c"]
    assert catalogs.read(LoadingFlags("set")).classes == ["a", "b", "c"]


def test_drawings_are_no_masks_of_each_other_or_of_another_class():
    Path("set/drawing").mkdir(parents=True)
    for n in range(5):
        save_noise(f"photo/{n}.png")
        for extension in "png", "bmp":
            drawing = Image.fromarray(np.arange(64).reshape(8, 8) < 9 * n + 5)
            drawing.save(f"set/drawing/{n}.{extension}")
    assert sum(split_sizes(loaded_set()).values()) == 15


def test_a_mask_of_another_size_is_asked_about():
    for c, n in itertools.product("ab", range(5)):
        save_noise(f"{c}/images/{n}.png")
        Path("set", c, "masks").mkdir(exist_ok=True)
        Image.fromarray(np.arange(81).reshape(9, 9) < 9 * n).save(f"set/{c}/masks/{n}.png")
    with pytest.raises(ValueError, match=r'--leave_out "\*masks\*"; if not, add --as_is'):
        loaded_set()
    assert split_sizes(loaded_set(leave_out="*masks*")) == {"train": 8, "test": 2}
