"""No accuracy may rest on images that were trained on, or on labels that were read wrongly."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import checkpoints
import evaluate
import train_final
from loading import image_files, leaks
from runtime import datasets
from runtime.datasets import Source, Use
from runtime.flags import DataFlags
from support import SEARCH, TRAIN, image_folder, load_data, stored_splits
from train_final import train
from train_imagenet import ImageNetFlags
from train_search import search
from utils import UserError

pytestmark = pytest.mark.usefixtures("_unchecked")
CPU = torch.device("cpu")
SMALL = TRAIN | {"arch": "ResNet", "dataset": "set", "max_images": None}


def save(*paths, seed=None):
    """Noise: the same for one seed, and else another for each path."""
    for path in paths:
        rng = np.random.default_rng(list(path.encode()) if seed is None else seed)
        Path("set", path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="u1")).save(Path("set", path))


def table(header, rows, name="labels.csv"):
    Path("set", name).write_text("\n".join([header, *rows]))


def load(portion=None, **settings):
    return load_data(DataFlags(**{"dataset": "set"} | settings), CPU, "darts", portion)


def sizes(data):
    return {name: len(split) for name, split in data.splits.items()}


def sides(data, key):
    """Each split's set of key(path), which must have nothing in common."""
    found = {
        name: set(map(key, map(Path, image_files.paths(x))))
        for name, x in data.catalog.splits.items()
    }
    assert sum(map(len, found.values())) == len(set().union(*found.values()))
    return found


def count(**settings):
    return sum(map(sum, evaluate.evaluate(weights="run", **settings)["confusion"]))


@pytest.mark.parametrize("seed", range(20))
def test_units_stay_whole_and_every_class_keeps_training_images(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(300) % rng.integers(2, 6)
    copies, groups = rng.integers(3000, size=300), rng.integers(rng.integers(40, 200), size=300)
    wanted = np.bincount(labels) // 5
    names = datasets.rows("x", 300)
    digests = {name: f"{n:016x}" for name, n in zip(names, copies, strict=True)}
    unit = leaks.units(Source(names, labels, groups.astype(str), digests=digests))
    held = leaks.hold_out(unit, labels, wanted)
    for key in copies, groups:
        assert not set(key[held]) & set(key[~held])
    assert set(labels[~held]) == set(labels[held])
    assert abs(held.sum() - wanted.sum()) <= max(10, np.bincount(unit).max())


def test_copies_stay_on_one_side_of_every_drawn_split():
    for n in range(60):
        save(f"{n % 2}/IMG_{n}.png", f"{n % 2}/IMG_{n} (1).png", seed=n)
    streamed = ImageNetFlags(dataset="set", image_size=8, workers=0).load_data(CPU, Use())
    for data in load(), load(0.5), streamed:
        assert len(sides(data, Path.read_bytes)["test"]) == 12
    assert sizes(load(0.5)) == {"train": 48, "val": 48}


def test_a_copy_in_another_format_is_not_tested_on_by_either_script(capsys):
    for n in range(40):
        save(f"{n % 2}/{n}.png", f"{n % 2}/copy{n}.bmp", seed=n)
    pixels = {
        name: {x.numpy().tobytes() for x in split.pixels} for name, split in load().splits.items()
    }
    assert (
        not pixels["train"] & pixels["test"] and "that repeat training" in capsys.readouterr().out
    )
    train(**SMALL, save="run")
    assert count() == sizes(load())["test"] < 16


def test_a_users_own_splits_that_share_images_are_counted(capsys):
    save(*(f"{split}/{n % 2}/{n}.png" for split in ("train", "test") for n in range(8)))
    for n in range(3):
        save(f"train/0/a{n}.png", f"test/0/b{n}.tif", seed=n)
    assert sizes(load())["test"] == 11
    assert "warning: 3 of the 11 test images are copies" in capsys.readouterr().out


def test_groups_by_subfolder(capsys):
    save(*(f"{c}/patient{p}/day/{n}.png" for c in "ab" for p in range(10) for n in range(3)))
    load()
    assert "use --groups subfolder" in capsys.readouterr().out
    found = sides(load(0.75, groups="subfolder"), lambda path: path.parts[-3])
    assert {name: len(x) for name, x in found.items()} == {"train": 6, "val": 2, "test": 2}
    assert "warning" not in capsys.readouterr().out
    search(**SEARCH | {"dataset": "set", "generations": 1}, groups="subfolder")
    assert capsys.readouterr().out.endswith("--groups subfolder\n")
    flags = train_final.TrainFlags.resolve(SMALL | {"groups": "subfolder", "keep": "best"})
    assert (
        sides(load_data(flags, CPU, "darts"), lambda path: path.parts[-3])["test"] == found["test"]
    )
    train(**SMALL, groups="subfolder", save="run")
    assert count() == count(dataset="set") == 12


def test_groups_by_a_column_or_an_array():
    save(*(f"images/{n}.png" for n in range(40)))
    table("file,Speaker ID,finding", (f"{n}.png,s{n // 8},{n % 2}" for n in range(40)))
    assert len(sides(load(groups="speaker_id"), lambda path: int(path.stem) // 8)["test"]) == 1
    x = np.random.default_rng(0).random((40, 8, 8))
    np.savez("set.npz", x=x, y=np.arange(40) % 2, speaker=np.arange(40) // 20)
    test = load(dataset="set.npz", groups="speaker").catalog.splits["test"]
    assert len(test) == 20 and len(set(test.groups)) == 1
    for settings, cause in (
        ({"groups": "speaker"}, "no group can be held out to validate"),
        ({"groups": "site"}, "no such"),
    ):
        with pytest.raises(UserError, match=cause):
            load(0.5, dataset="set.npz", **settings)


def test_a_split_column_is_known_by_its_values_and_any_other_is_named(capsys):
    save(*(f"images/{n}.png" for n in range(10)))
    rows = (f"{n}.png,{n % 2},{'Test' if n < 4 else 'train'},{n < 2}" for n in range(10))
    table("file,label,phase,is_valid", rows)
    assert sizes(load()) == {"train": 6, "test": 4}
    assert "its column phase; columns not used: is_valid" in capsys.readouterr().out


def test_fine_tuning_and_evaluate_leave_out_the_same_images(capsys):
    image_folder("set", count=50)
    train(**SMALL, save="first")
    for path in Path("set").glob("*/*.png"):
        path.rename(path.with_stem(f"new{path.stem}"))
    shutil.copy("first/checkpoint.pt", "alone.pt")  # which has no splits.csv beside it
    tuned = train(**SMALL, weights="alone.pt", save="run")
    fresh = count()
    assert f"left out: {20 - fresh} test images" in capsys.readouterr().out and 0 < fresh < 12
    assert tuned["top1"] == evaluate.evaluate(weights="run")["top1"]
    assert train(resume="run", epochs=2)["top1"] == evaluate.evaluate(weights="run")["top1"]
    train(**SMALL, weights="first", save="beside")
    before, now = (stored_splits(run)["test"] for run in ("first", "beside"))
    assert sorted(name.replace("new", "") for name in now) == sorted(before)


def test_a_roboflow_export():
    for split, images in ("train", 6), ("valid", 2), ("test", 3):
        save(*(f"{split}/{n}.png" for n in range(images)))
        rows = (
            f"{n}.png, " + ", ".join(str(int(n % 3 == c)) for c in range(3)) for n in range(images)
        )
        table("filename, Cat, Y, dog", rows, f"{split}/_classes.csv")
    data = load()
    assert data.spec.classes == ["Cat", "Y", "dog"] and sizes(data) == {
        "train": 6,
        "val": 2,
        "test": 3,
    }
    assert data.splits["test"].labels.tolist() == [0, 1, 2]
    table("filename, Cat, Y, dog", ["0.png, 1, 0, 1"], "test/_classes.csv")
    with pytest.raises(UserError, match="line 2 has both Cat and dog"):
        load()


def test_a_val_or_test_split_may_lack_classes(capsys):
    save(*(f"train/{c}/{n}.png" for c in "abc" for n in range(3)), "val/b/x/0.png", "test/c/0.png")
    Path("set/test/a").mkdir()
    splits = load().splits
    assert (splits["val"].labels.tolist(), splits["test"].labels.tolist()) == ([1], [2])
    assert "test has no images of 2 of the classes: a, b" in capsys.readouterr().out


@pytest.mark.parametrize(
    "form", ["/home/me/old/images/im{}.png", r"C:\data\IM{}.PNG", "../im{}.jpg"]
)
def test_paths_that_are_spelt_otherwise(form):
    save(*(f"images/im{n}.png" for n in range(10)))
    table("path,label", (f"{form.format(n)},{'ab'[n > 4]}" for n in range(10)))
    train = load().catalog.splits["train"]
    assert [int(path[-5]) > 4 for path in image_files.paths(train)] == train.labels.tolist()


@pytest.mark.parametrize("rows", [[], ["im0.png,", "im1.png,"]])
def test_a_table_without_labels_is_named(rows):
    save(*(f"images/im{n}.png" for n in range(4)))
    table("path,label", rows)
    with pytest.raises(UserError, match=r"labels.csv gives no image a class"):
        load()


def test_a_table_that_matches_nothing_is_named_with_its_first_row():
    save(*(f"images/im{n}.png" for n in range(4)))
    table("path,label", (f"photo{n}.png,{n % 2}" for n in range(4)))
    with pytest.raises(
        UserError, match=r"labels.csv names none of the images; line 2 is photo0.png"
    ):
        load()


def test_an_unrelated_table_beside_class_folders(capsys):
    names = [f"pets/{c}/{c}{n}.png" for c in ("cat", "dog") for n in range(6)]
    save(*names)
    table(
        "file,source",
        (f"{name},{'web' if n % 2 else 'own'}" for n, name in enumerate(names)),
        "sources.csv",
    )
    with pytest.raises(UserError, match=r"column source of .* or the folders cat, dog"):
        load()
    Path("set/sources.csv").unlink()
    assert load().spec.classes == ["cat", "dog"]
    assert "labels: the names of the folders" in capsys.readouterr().out


def test_doubtful_labels_are_warned_of(capsys):
    save(*(f"images/{n}.png" for n in range(12)))
    table("file,label", (f"{n}.png,{['cat', 'Cat', 'dog', 'NA'][n % 4]}" for n in range(12)))
    load()
    output = capsys.readouterr().out
    assert "'Cat' and 'cat' count as different" in output and "'NA' counts as a class" in output


class Wrapper(Dataset):
    def __init__(self, inner, renumber=int):
        self.inner, self.renumber = inner, renumber

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, n):
        return self.inner[n][0], self.renumber(self.inner[n][1])


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: Subset(x, range(len(x))[::-1]), lambda x: Wrapper(ConcatDataset([x]))],
)
def test_a_datasets_classes_go_by_name(wrap):
    abc, bc, bcd = (ImageFolder(image_folder(name, name, 3)) for name in ("abc", "bc", "bcd"))
    data = load(dataset={"train": wrap(abc), "test": wrap(bc)})
    assert data.spec.classes == [*"abc"] and set(data.splits["test"].labels.tolist()) == {1, 2}
    with pytest.raises(UserError, match="class 'd' is in the test split"):
        load(dataset={"train": wrap(abc), "test": wrap(bcd)})
    both = load(dataset={"train": wrap(ConcatDataset([abc, bcd])), "test": wrap(bc)})
    assert collections.Counter(both.splits["train"].labels.tolist()) == {0: 3, 1: 6, 2: 6, 3: 3}
    assert load(dataset=Wrapper(abc, lambda label: 2 - label)).spec.classes == [*"012"]


def test_a_second_dataset_is_tested_on_whole():
    first, second = (TensorDataset(torch.rand(30, 1, 8, 8), torch.arange(30) % 2) for _ in range(2))
    train(**SMALL | {"dataset": first}, save="run")
    assert (count(dataset=first), count(dataset=second)) == (6, 30)


def test_files_after_a_normalised_dataset_are_warned_of(capsys):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.2)])
    train(**SMALL | {"dataset": (images := ImageFolder(image_folder("set"), steps))}, save="run")
    capsys.readouterr()
    checkpoints.load("run").predict([x for x, _ in images])
    assert not capsys.readouterr().out
    for settings in {"predict": "set"}, {"dataset": "set"}:
        evaluate.evaluate(weights="run", **settings)
        assert capsys.readouterr().out.count("on another scale") == 1


@pytest.mark.parametrize(
    ("trained_on", "most"), [("set.npz", 60_000), ("set.npz", 200), ("set", 4000)]
)
def test_16_bit_files_and_arrays_give_the_same(trained_on, most, capsys):
    x, y = np.random.default_rng(0).integers(most, size=(12, 8, 8), dtype="u2"), np.arange(12) % 2
    np.savez("set.npz", x=x, y=y)
    files = [Path(f"set/{label}/{n:02}.png") for n, label in enumerate(y)]
    for path, pixels in zip(files, x, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    train(**SMALL | {"dataset": trained_on}, save="run")
    wanted = (net := checkpoints.load("run")).probabilities(x)
    for same in files, map(Image.open, files):
        torch.testing.assert_close(net.probabilities(same), wanted)
    assert "another scale" not in capsys.readouterr().out


@pytest.mark.parametrize("channels", [1, 3, 9])
def test_one_image_is_one_image_in_any_form(channels):
    x = torch.rand(12, channels, 10, 12)
    train(
        **SMALL | {"dataset": TensorDataset(x, torch.arange(12) % 2), "image_size": None},
        save="run",
    )
    wanted = (net := checkpoints.load("run")).probabilities(x)
    forms = [x[0], x[0].numpy(), x[0].permute(1, 2, 0), [x[0]], x[:1]] + [x[0, 0]] * (channels == 1)
    for form in forms:
        torch.testing.assert_close(net.probabilities(form), wanted[:1])
    if channels == 1:
        assert len(net.predict(x[:3, 0])) == 3


def test_a_run_leaves_the_callers_generator_alone():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    train(**SMALL | {"dataset": image_folder("set")})
    search(**SEARCH | {"generations": 1})
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_the_weights_of_a_compiled_model(prefix):
    state = (
        checkpoints.Blueprint(str(checkpoints.genotypes.DARTS_V2), 2, 3).build(10, 3).state_dict()
    )
    torch.save({prefix + key: x for key, x in state.items()}, "net.pt")
    torch.testing.assert_close(checkpoints.load("net.pt", "DARTS_V2").net.state_dict(), state)


@pytest.mark.parametrize(
    "given",
    [
        {"pop_size": None},
        {"generations": None},
        {"objectives": 3},
        {"primitives": 1.5},
        {"dataset": 3},
    ],
)
def test_a_setting_of_the_wrong_type_is_named(given):
    with pytest.raises(UserError, match=f"{next(iter(given))} must be"):
        search(**SEARCH | given)
