import argparse
import collections
import datetime
import functools
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from mfnet import CheckpointError
from mfnet.models.tensor_files import read_content
from mfnet.models.weights import read_state_dict


def network(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(collections.OrderedDict(conv=nn.Conv2d(3, 4, 1), bn=nn.BatchNorm2d(4)))
    net(torch.rand(2, 3, 4, 4))
    return net


RAW, EMA = (network(seed).state_dict() for seed in (0, 1))


def under(prefix, state=RAW):
    return {prefix + key: value for key, value in state.items()}


class Settings(dict):
    """As Lightning's AttributeDict and EasyDict."""


class History(list):
    pass


def optimiser_state():
    net = nn.Sequential(*(network(n) for n in range(4)))
    optimiser = torch.optim.Adam(net.parameters())
    net[0](torch.rand(2, 3, 4, 4)).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


CLUTTER = {
    "best": np.float64(0.8),
    "curve": np.arange(3),
    "loss": torch.tensor(0.1),
    "paths": {pathlib.Path("a"): pathlib.PureWindowsPath("b")},
    "args": argparse.Namespace(output=pathlib.Path("runs"), when=datetime.date(2020, 1, 1)),
    "hyper_parameters": Settings(rate=functools.partial(max, 1), seen=range(3)),
    "meters": [collections.defaultdict(int, a=1), collections.deque([1, 2]), History([1, 2])],
    "random": np.random.default_rng(0),
    "optimizer": optimiser_state(),
}
SAVED = {
    "plain": RAW,
    "stacked prefixes": under("module._orig_mod.module."),
    "a compiled part": {k.replace("conv.", "conv._orig_mod."): v for k, v in RAW.items()},
    "lightning": {"state_dict": under("model._orig_mod.") | {"criterion.weight": torch.ones(2)}},
    "deep": {"run": [{"checkpoint": Settings(net=under("module."))}]},
    "tuple": (RAW, optimiser_state(), 3),
    "thop": RAW | {"total_ops": torch.ones(1), "conv.total_params": torch.ones(1)},
    "averaged model": AveragedModel(network(0)).state_dict(),
    "clutter": {"anything": RAW, **CLUTTER},
    "clutter among the tensors": {**RAW, **CLUTTER},
    "student": {"state_dict": under("teacher.", EMA) | under("model.")},
    "twice": {"last": RAW, "best": dict(RAW)},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("form", SAVED)
def test_weights_are_found_however_they_were_saved(tmp_path, form, zipped):
    torch.save(SAVED[form], path := tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_state_dict(path, keys=list(RAW)), RAW)


@pytest.mark.parametrize("form", ["plain", "stacked prefixes", "deep", "tuple", "thop", "clutter"])
def test_weights_are_found_without_the_networks_keys(tmp_path, form):
    torch.save(SAVED[form], path := tmp_path / "w.pth")
    torch.testing.assert_close(read_state_dict(path), RAW)


def test_the_networks_keys_decide_the_prefix_and_surplus_layers_show(tmp_path):
    larger = under("seg.model.") | {"seg.refine.weight": torch.ones(2)}
    safetensors.torch.save_file(larger, path := tmp_path / "named.pth")
    own = under("model.").keys()
    assert read_state_dict(path, keys=own).keys() == own | {"refine.weight"}
    assert read_state_dict(path, keys=under("module.").keys()).keys() == under("module.").keys()
    with pytest.raises(CheckpointError, match="none of this network's"):
        read_state_dict(path, keys=["other.weight"])


@pytest.mark.parametrize(
    "content",
    [
        {"ema": EMA, "model": RAW},
        {"state_dict": RAW, "state_dict_ema": under("module.", EMA)},
        {"state_dict": under("ema_model.module.", EMA) | under("segmenter.")},
        under("ema.ema_model.", EMA) | under("ema.online_model."),
        {**RAW, "EMA": {"shadow": EMA, "decay": 0.99}},
        {"last": RAW, "smooth": AveragedModel(network(1)).state_dict()},
        {"state_dict": EMA, "current_model_state": RAW},
    ],
)
def test_raw_or_ema_weights_are_chosen_and_named(tmp_path, caplog, content):
    torch.save(content, path := tmp_path / "w.pth")
    for ema, expected, kind in ((None, RAW, "raw"), (False, RAW, "raw"), (True, EMA, "EMA")):
        torch.testing.assert_close(read_state_dict(path, ema=ema, keys=list(RAW)), expected)
        assert f"using the {kind} weights" in caplog.messages[-1]


def test_an_average_of_the_parameters_borrows_the_statistics(tmp_path):
    parameters = {key: EMA[key] for key, _ in network(0).named_parameters()}
    torch.save({"model": RAW, "ema": parameters}, path := tmp_path / "w.pth")
    torch.testing.assert_close(read_state_dict(path, ema=True, keys=list(RAW)), RAW | parameters)


@pytest.mark.parametrize(
    ("content", "ema", "cause"),
    [
        ({"model": RAW}, True, "no EMA weights"),
        ({"model_ema": EMA}, False, "no raw weights"),
        ({"left": RAW, "right": EMA}, None, "several networks, under 'left' and 'right'"),
        (network(0), None, "never unpickled"),
        ({"epoch": 3}, None, "not a file of plain tensors"),
    ],
)
def test_what_cannot_be_chosen_is_refused(tmp_path, content, ema, cause):
    torch.save(content, path := tmp_path / "w.pth")
    with pytest.raises(CheckpointError, match=cause):
        read_state_dict(path, ema=ema, keys=list(RAW))


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_code_is_never_unpickled(tmp_path, zipped):
    code, path = MakesAFile(tmp_path / "ran"), tmp_path / "w.pth"
    torch.save({"state_dict": code}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(CheckpointError, match="never unpickled"):
        read_state_dict(path)
    torch.save({"state_dict": RAW, "hook": code}, path, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_state_dict(path), RAW)
    assert not (tmp_path / "ran").exists()


def test_an_old_file_keeps_its_types_and_views_and_is_refused_when_cut(tmp_path):
    whole, path = torch.arange(24).view(4, 6), tmp_path / "w.pth"
    state = {"view": whole.T[1:], "none": torch.ones(0), "p": nn.Parameter(torch.ones(2))}
    state |= {str(kind): whole.to(kind) for kind in (torch.half, torch.bfloat16, torch.bool)}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_content(path), state)
    content = path.read_bytes()
    for length in range(20, len(content), 37):
        path.write_bytes(content[:length])
        with pytest.raises(CheckpointError, match="truncated"):
            read_content(path)


@pytest.mark.parametrize(
    "text",
    [
        "<!DOCTYPE html><html><body>Quota exceeded</body></html>",
        "\ufeff\n<html>",
        '{"error": "Invalid credentials"}',
        "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n",
    ],
)
def test_failed_downloads_are_named(tmp_path, text):
    (path := tmp_path / "w.pth").write_text(text, encoding="utf-8")
    with pytest.raises(CheckpointError, match="download failed"):
        read_state_dict(path)
