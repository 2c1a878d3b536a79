import os
import runpy

import pytest
import torch

import mfnet
from mfnet.cli.process import keep_freed_memory
from mfnet.engines import cuda
from tests.support import toy
from tests.support.commands import ROOT


def pytest_configure():
    keep_freed_memory()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda.gpu_count():
        (pytest.fail if os.environ.get("MFNET_REQUIRE_GPU") else pytest.skip)("needs a GPU")


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs ../shared")
    return folder


@pytest.fixture(scope="session")
def unpacked(shared, tmp_path_factory):
    """The path of a test checkpoint, 'seeded' or 'camo', in the authors' layout."""
    folder = tmp_path_factory.mktemp("checkpoints")

    def path_of(name):
        if not (path := folder / f"{name}.pth").exists():
            unpack = runpy.run_path(shared / "checkpoints/unpack.py")["unpack"]
            torch.save(unpack(shared / f"checkpoints/mfnet-{name}.npz"), path)
        return path

    return path_of


@pytest.fixture(scope="session")
def res2net(unpacked):
    return mfnet.load_model(unpacked("seeded"))


@pytest.fixture(scope="session")
def toy_bundle(tmp_path_factory):
    return toy.write_bundle(tmp_path_factory.mktemp("toy") / "bundle")


@pytest.fixture(scope="session")
def built_in_bundle(tmp_path_factory):
    output = tmp_path_factory.mktemp("built-in") / "bundle"
    return mfnet.export_engine(None, output, precision="fp32", target="cpu", size=192)


@pytest.fixture
def double(monkeypatch):
    from tests.support.device_double import Driver

    driver = Driver(gpus=2)
    driver.install(monkeypatch.setattr)
    return driver
