"""The `torch` target's use of PyTorch. Its CUDA classes are mocks with the real signatures."""

from contextlib import closing, nullcontext
from unittest import mock

import pytest
import torch

from mfnet.engines import cuda
from mfnet.engines.pytorch import TorchEngine


@pytest.fixture
def graph(monkeypatch):
    graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "ExternalStream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(TorchEngine, "_tensor", lambda self, _, shape, kind: torch.zeros(shape))
    return graph


def test_pytorch_captures_its_own_graph_with_autotuning_on(double, graph):
    autotuned = []

    def network(images):
        autotuned.append(torch.backends.cudnn.benchmark)
        return images[:, None, :, :, 0]

    with closing(cuda.Device(0)) as device:
        engine = TorchEngine(network, (4, 6), device)
        engine.capture(engine.bind(2, 0, 0))()
    assert [call[0] for call in graph.method_calls] == ["capture_begin", "capture_end", "replay"]
    assert not double.calls["cuStreamBeginCapture"]
    assert autotuned == [True] and not torch.backends.cudnn.benchmark


def test_a_failed_capture_is_ended_and_keeps_its_cause(double, graph):
    graph.capture_end.side_effect = RuntimeError("a previous error during capture")
    with closing(cuda.Device(0)) as device:
        engine = TorchEngine(mock.Mock(side_effect=RuntimeError("the cause")), (4, 6), device)
        with pytest.raises(RuntimeError, match="the cause"):
            engine.capture(engine.bind(2, 0, 0))
    graph.capture_end.assert_called_once()
