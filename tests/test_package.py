"""The examples, the wheel, and what the runtime must not load or contact."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.clips import read_clip, write_clip
from tests.support.commands import ROOT


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.mp4", range(6))


def test_opencv_example(toy_bundle, clip):
    assert (
        len(
            output_of(
                sys.executable, ROOT / "examples/opencv_loop.py", toy_bundle, clip
            ).splitlines()
        )
        == 6
    )


def test_cameras_example(toy_bundle, clip):
    assert "frames=12" in output_of(
        sys.executable, ROOT / "examples/several_cameras.py", toy_bundle, clip, clip
    )


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
def test_ffmpeg_example(toy_bundle, clip, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output_of(
        ROOT / "examples/ffmpeg_pipe.sh",
        toy_bundle,
        clip,
        tmp_path / "o.mp4",
        env=os.environ | {"PATH": path},
    )
    assert len(read_clip(tmp_path / "o.mp4")[0]) == 6


def test_the_runtime_loads_no_pytorch_and_opens_no_connection(toy_bundle, tmp_path):
    script = """
import sys
outward = "socket.connect", "socket.getaddrinfo", "urllib.Request"
sys.addaudithook(lambda name, args: name in outward and print(name))
import mfnet
assert "numpy" not in sys.modules
import numpy
mfnet.Segmenter(sys.argv[1]).predict(numpy.zeros((9, 9, 3), "uint8"))
print({"torch", "timm", "onnx"} & set(sys.modules))
"""
    assert (
        output_of(sys.executable, "-c", script, toy_bundle, env={"HOME": str(tmp_path)})
        == "set()\n"
    )


def test_the_gpu_path_imports_without_the_cpu_and_file_libraries():
    script = """
import sys
sys.modules.update(dict.fromkeys(["av", "openvino", "cykooz_resizer", "pi_heif", "isal"]))
import mfnet.benchmarks.gpu_check
"""
    output_of(sys.executable, "-c", script)


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    shutil.copytree(
        ROOT / "mfnet", tmp_path / "mfnet", ignore=shutil.ignore_patterns("__pycache__")
    )
    expected = {p.relative_to(tmp_path).as_posix() for p in tmp_path.rglob("*") if p.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    output_of(sys.executable, "-m", "build", "--wheel", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert expected <= set(wheel.namelist())
