"""Tests of export/, in the real ONNX Runtime and OpenCV. `make test-slow` installs those."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import checkpoints
import evaluate
import genotypes
from export import int8, onnx_export
from runtime import named_sets
from runtime.batches import InputSpec
from runtime.blueprints import Blueprint
from support import CELL_201, ENVIRONMENT, ROOT, TRAIN_201, refusal, stored_splits
from train_final import train

pytestmark = pytest.mark.usefixtures("_unchecked")


class OwnLayers(nn.Module):
    """What a user's operation may have, and ours do not: averages that count their padding."""

    def __init__(self):
        super().__init__()
        self.pools = nn.Sequential(nn.AvgPool2d(3, 1, 1), nn.AvgPool2d((3, 5), 2, (1, 2)))
        self.classifier = nn.Linear(3, 5)

    def forward(self, x):
        return self.classifier(self.pools(x.flip(2, 3))[:, :, :2].mean((2, 3))), None


NETWORKS = {
    "darts": lambda: Blueprint(str(genotypes.EvNAS_A), 4, 3).build(5, 3),
    "nb201": lambda: Blueprint(CELL_201, 4, 1).build(5, 3),
    "views": lambda: Blueprint(CELL_201, 4, 1, False, "pool3", "quarters", "standard", True).build(
        5, 3
    ),
    "separable": lambda: Blueprint(CELL_201, 4, 1, False, "mobile", "max", "white").build(5, 3),
    "own": OwnLayers,
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each network's export, as the path without its suffix, with the logits that torch gives."""
    folder, wanted = tmp_path_factory.mktemp("exports"), {}
    spec = InputSpec(list("abcde"), (3, 17, 22), [0.5] * 3, [0.25] * 3)
    torch.manual_seed(0)
    images = torch.rand(4, 3, 17, 22) * torch.rand(4, 3, 1, 1) * torch.linspace(0, 1, 22)
    for name, build in NETWORKS.items():
        net = build().requires_grad_(False)
        net.classifier.weight.normal_()
        for _ in range(20):  # so that batch norm keeps the images' differences alive
            net((images - 0.5) / 0.25)
        (folder / f"{name}.onnx").write_bytes(onnx_export.onnx_model(net, spec))
        np.save(folder / f"{name}.npy", images.numpy())
        wanted[str(folder / name)] = net.eval()((images - 0.5) / 0.25)[0].numpy()
    return wanted


@pytest.mark.slow
def test_every_runtime_gives_torchs_logits(exports, subtests):
    for folder, runtime, version in [
        (None, "onnxruntime", onnxruntime.__version__),
        ("oldest", "onnxruntime", "1.17."),
        ("oldest", "opencv", "4.10."),
        ("opencv4", "opencv", "4."),
        ("opencv5", "opencv", "5."),
    ]:
        with subtests.test(f"{runtime} {version}"):
            packages = ROOT / ".venv/runtimes" / (folder or "")
            if folder and not (packages / "cv2").is_dir():
                pytest.skip(f"needs the packages of tests/runtimes/{folder}.txt")
            command = [sys.executable, ROOT / "tests/runtimes/run.py", runtime, *exports]
            output = subprocess.check_output(
                command, env=ENVIRONMENT | {"PYTHONPATH": str(packages)}
            )
            result = json.loads(output)
            assert result["version"].startswith(version)
            for name, wanted in exports.items():
                batch, one = result["logits"][name]
                assert wanted.std(0).mean() > 0.01
                np.testing.assert_allclose(batch, wanted, atol=1e-4, err_msg=name)
                np.testing.assert_allclose(one, wanted[:1], atol=1e-4, err_msg=name)


def photographs(grey):
    """Two classes of JPEG files, brighter at the top or the left, that EXIF turns in all ways."""
    rng = np.random.default_rng(0)
    for n in range(48):
        ramp = np.linspace(0, 160, 40)
        pixels = rng.random((30, 40, 3)) * 90 + (ramp[:30, None, None] if n % 2 else ramp[:, None])
        image = Image.fromarray(pixels.astype(np.uint8)).convert("L" if grey else "RGB")
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = n // 2 % 8 + 1
        Path(f"my_images/{'ab'[n % 2]}").mkdir(parents=True, exist_ok=True)
        image.save(f"my_images/{'ab'[n % 2]}/{n}.jpg", exif=exif)
    return "my_images"


def of_the_manual(resize):
    page = (ROOT / "docs/deploy.md").read_text("utf-8")
    program, cropping = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(program.replace("\n\n", "\n").splitlines()) <= 10
    return re.sub(r"image = image.resize.*\n", cropping, program) if resize == "crop" else program


@pytest.mark.parametrize(("grey", "resize"), [(False, "stretch"), (True, "crop")])
def test_the_manuals_program_predicts_as_evaluate_does(grey, resize, monkeypatch, capsys):
    data = {"dataset": photographs(grey), "resize": resize, "as_is": True, "image_size": 15}
    train(**TRAIN_201 | data | {"epochs": 6, "init_channels": 4}, arch="PlainCNN", save="run")
    Image.new("RGB", (50, 20), "orange").save("my_images/a/another_shape.png")
    wanted = evaluate.evaluate(weights="run", onnx="net.onnx", predict="my_images")
    trained = checkpoints.load("run")
    for file, name in wanted["predictions"].items():
        monkeypatch.setattr(sys, "argv", ["classify.py", file])
        capsys.readouterr()
        exec(of_the_manual(resize), names := {})
        ours = torch.tensor(names["logits"]).softmax(1)
        torch.testing.assert_close(ours, trained.probabilities(file), atol=0.03, rtol=0)
        assert capsys.readouterr().out.strip() == name or wanted["confidences"][file] < 0.53
    assert np.ptp(trained.probabilities(wanted["predictions"])[:, 0].numpy()) > 0.3
    model = onnx.load("net.onnx")
    assert model.ir_version <= 9 and model.opset_import[0].version <= 20


@pytest.mark.parametrize(
    ("spec", "mode", "scale", "said"),
    [
        ({"scale": "bytes"}, "RGB", "0 to 1", ["EXIF", "RGB", "Stretch", "by 255"]),
        (
            {"shape": (1, 8, 9), "resize": "crop"},
            "L",
            "0 to 1",
            ["grey", "height of 8 and a width of 9"],
        ),
        (
            {"resize": "crop", "zoom": 256 / 224},
            "RGB",
            "0 to 1",
            ["1.143 times", "Crop its centre"],
        ),
        ({"scale": "as is", "resize": "never"}, None, "as in training", ["Leave its", "Dataset"]),
        ({"scale": "0 to 255", "shape": (5, 8, 8)}, None, "0 to 1", ["5 channel", "by 255"]),
    ],
)
def test_the_metadata_says_how_to_prepare_an_image(spec, mode, scale, said):
    usual = {"classes": ["a", "b"], "shape": (3, 8, 8), "mean": [], "std": []}
    about = onnx_export.metadata(InputSpec(**usual | spec))
    text = " ".join(about["preparation"])
    assert (about["mode"], about["scale"]) == (mode, scale)
    assert all(words in text for words in said) and ("EXIF" in text) == bool(mode)


def test_an_8_bit_export_is_calibrated_on_training_images_and_truly_reported(
    monkeypatch, capsys, caplog
):
    def quantised(original, spec, training, test, quantised=int8.quantised):
        used.append((set(training.names), set(test.names)))
        return quantised(original, spec, training, test)

    used, data = [], {"max_images": 300, "image_size": 16, "init_channels": 16, "epochs": 4}
    trained = train(
        **TRAIN_201 | data | {"batch_size": 30}, arch="PlainCNN", stem="white", save="run"
    )
    monkeypatch.setattr(int8, "quantised", quantised)
    evaluate.main("--weights run --onnx net.onnx --int8 --json".split())
    output = capsys.readouterr()
    result = json.loads(output.out.splitlines()[-1])["int8"]
    splits = stored_splits("run")
    assert used == [(set(splits["train"]), set(splits["test"]))]
    assert not [record for record in caplog.records if record.name == "root"]
    assert result["float32"]["top1"] == pytest.approx(trained["top1"]) and trained["top1"] > 40
    assert result["int8"]["bytes"] == Path("net.onnx").stat().st_size
    assert result["int8"]["bytes"] < 0.4 * result["float32"]["bytes"]
    assert abs(int8.points_lost(result)) <= 2 and result["split"] == "test"
    session, classifier = onnxruntime.InferenceSession("net.onnx"), checkpoints.load("run")
    images = np.array(named_sets.shapes()[1][0][:50])
    ours = session.run(None, {"images": np.float32(images / 255)})[0]
    error = torch.tensor(ours).softmax(1) - classifier.probabilities(images)
    assert error.abs().amax(1).mean() < 0.02  # sums that overflow give far more
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["evnas"])["classes"] == classifier.spec.classes


def test_an_8_bit_export_that_loses_too_much_needs_the_users_word(monkeypatch, capsys):
    train(
        **TRAIN_201 | {"dataset": photographs(False), "max_images": None},
        arch="PlainCNN",
        as_is=True,
        train_on_all=True,
        save="run",
    )
    monkeypatch.setattr(int8, "_accuracies", lambda *_: {"float32": 90, "int8": 87.5})
    Path("net.onnx").write_bytes(b"an earlier export")
    command = "--weights run --onnx net.onnx --int8".split()
    message = refusal(evaluate.main, *command)
    assert "lost 2.50 points" in message and Path("net.onnx").read_bytes() == b"an earlier export"
    evaluate.main([*command, *message.split()[-2:]])
    assert "87.50 % on training images" in capsys.readouterr().out
    assert any(node.op_type == "QuantizeLinear" for node in onnx.load("net.onnx").graph.node)
    assert "no --onnx" in refusal(evaluate.main, "--weights", "run", "--int8")
    assert "no --int8" in refusal(evaluate.main, *command[:-1], "--max_int8_loss", 5)
