import shutil

import pytest
import torch
from google.protobuf import text_format
from torch import nn
from tritonclient.grpc import model_config_pb2

from mfnet import InputError, MfnetError, ParityError
from mfnet.bundle import PROGRAM, Bundle
from mfnet.cli.export import export
from mfnet.cli.main import application
from mfnet.engines import cuda
from mfnet.models.blocks import normalise
from mfnet.models.checkpoint import save_model
from tests.support.commands import mfnet, refusal
from tests.support.models import redundant_cinet, scenes, write_dataset
from tests.support.networks import Brightness

without_gpu = pytest.mark.skipif(cuda.gpu_count() > 0, reason="about machines with no GPU")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "cinet.safetensors"
    save_model(redundant_cinet(), path)
    return path


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("images"), 16)


@without_gpu
def test_a_bare_export_uses_the_built_in_model_and_adds_an_rtx_bundle(tmp_path):
    done = mfnet("export", "--fp16", cwd=tmp_path)
    assert "the built-in mfnet-s" in done.stdout and "generated scenes" in done.stdout
    cpu, rtx = (
        Bundle.open(tmp_path / f"bundles/mfnet-s-fp16-{t}").manifest
        for t in ("cpu", "tensorrt-rtx")
    )
    assert (cpu.parity["status"], cpu.parity["engine_was_run"]) == ("pass", True)
    assert (rtx.parity["status"], rtx.parity["engine_was_run"]) == ("pass", False)
    assert list(rtx.engine["convs"]) == ["Half"]
    assert "a GPU is needed" in refusal(
        "video", "bundles/mfnet-s-fp16-tensorrt-rtx", "-", "-o", "-", cwd=tmp_path
    )


def run_export(*arguments):
    """In this process, which saves importing PyTorch again."""
    application(export)([str(argument) for argument in arguments], standalone_mode=False)


@pytest.mark.parametrize(("target", "minutes"), [("cpu", 0.01), ("tensorrt-rtx", 0)])
def test_slimmed_int8(checkpoint, images, tmp_path, target, minutes):
    options = "--int8", "--slim", "--recover", minutes, "--calibration", images
    run_export(checkpoint, *options, "--target", target, "-o", tmp_path)
    manifest = Bundle.open(tmp_path).manifest
    assert manifest.parity["status"] == "pass" and "held back" in manifest.parity["data"]
    assert manifest.quantisation["int8_convs"] and manifest.slimming["narrowed_tensors"]
    assert manifest.slimming["recovery_minutes"] == minutes
    if target == "cpu":
        assert manifest.slimming["ranked_by"] == "measured time"
        with pytest.raises(InputError, match="does not suit"):
            run_export(tmp_path, "--target", "tensorrt-rtx")


@torch.no_grad()
def test_the_torch_target_stores_a_program_for_any_batch(checkpoint, tmp_path):
    run_export(checkpoint, "--fp32", "--target", "torch", "-o", tmp_path)
    program, images = torch.export.load(Bundle.open(tmp_path).file(PROGRAM)).module(), scenes(3, 64)
    expected = redundant_cinet()(normalise(images))[0]
    for count in (1, 3):
        torch.testing.assert_close(program(images[:count]), expected[:count], atol=1e-3, rtol=0)


def small_network():
    """It finds what is bright, and has convs to slim and to round."""
    torch.manual_seed(0)
    network = Brightness()
    mixing = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 16, 1)
    for conv in mixing[::2]:
        nn.init.uniform_(conv.weight, 0, 2 / conv.weight[0].numel())
    return nn.Sequential(network.features, nn.ReLU(), *mixing, nn.ReLU(), network.head)


def test_an_impossible_budget_writes_nothing_and_says_what_came_closest(
    images, toy_bundle, tmp_path
):
    output = shutil.copytree(toy_bundle, tmp_path / "bundle")
    options = "--int8", "--slim", "--calibration", images, "--target", "onnxruntime"
    model = f"{__name__}:small_network", "--size", 64
    with pytest.raises(ParityError, match="the closest was int8 at"):
        run_export(*model, *options, "--max-drift", 1e-7, "-o", output)
    assert Bundle.open(output).manifest.model == "toy"
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--size", "400"], "multiple of 32"),
        (["--size", "96x40"], "multiple of 32"),
        (["--size", "big"], "512x288"),
        (["--mean", "124,116,104"], "scaled to 0..1"),
        (["--std", "0"], "scaled to 0..1"),
        (["--weights", "w.pth"], "package.module:factory"),
        (["--output", "9"], "no output 9"),
        (["--max-batch", "1000"], "1 to 64"),
        (["--recover", "5"], "add --slim"),
        (["--slim", "--recover", "nan"], "give minutes"),
        (["--int8"], "needs --calibration"),
        (["--int8", "--calibration", "empty"], "no images"),
        (["--int8", "--calibration", "one"], "at least 8"),
        (["--target", "tpu"], "accepted: auto"),
        (["--gpu", "voodoo2"], "rtx3090"),
        pytest.param(["--target", "tensorrt"], 'pip install ".[tensorrt]"', marks=without_gpu),
    ],
)
def test_bad_options(checkpoint, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_dataset(tmp_path / "one", 1)
    with pytest.raises(MfnetError) as raised:
        run_export(checkpoint, *options)
    assert cause in str(raised.value) and "\n" not in str(raised.value)
    assert not (tmp_path / "bundles").exists()


def test_a_triton_repository(toy_bundle, tmp_path):
    folders = "-o", tmp_path / "b", "--triton", tmp_path / "repo"
    for _ in range(2):
        run_export(toy_bundle, "--target", "onnxruntime", *folders)
    text = (tmp_path / "repo/mfnet/config.pbtxt").read_text()
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    assert (config.backend, config.max_batch_size, list(config.input[0].dims)) == (
        "onnxruntime",
        4,
        [64, 64, 3],
    )
    assert config.HasField("dynamic_batching")
    assert (tmp_path / "repo/mfnet/2" / config.default_model_filename).is_file()
