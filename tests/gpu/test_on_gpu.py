"""The runtime on a real GPU, through PyTorch. `make gpu-check` runs these first."""

import numpy as np
import pytest
import torch

import mfnet
from mfnet.engines import cuda
from mfnet.engines.pytorch import TorchEngine
from mfnet.runtime.gpu import GpuPipeline
from tests.support import toy
from tests.support.toy import assert_mask_of, frame

pytestmark = pytest.mark.gpu


@pytest.fixture
def segmenter():
    mix = torch.tensor(toy.MIX).cuda()
    with cuda.opening(0) as device:
        engine = TorchEngine(lambda x: ((x * mix).sum(3) - 2.5)[:, None], toy.SIZE, device)
    with mfnet.Segmenter.over(GpuPipeline(engine, toy.SIZE, 8)) as opened:
        yield opened


def test_host_frames_of_many_sizes(segmenter):
    frames = [frame(n, (30 + 7 * n, 900 - 5 * n)) for n in range(100)]
    for mask, rgb in zip(segmenter.stream(frames), frames, strict=True):
        assert_mask_of(mask, rgb)


def test_tensors_on_the_callers_stream(segmenter):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        source = torch.empty(50, 70, 3, dtype=torch.uint8, device="cuda")
        outs = torch.empty(20, 50, 70, dtype=torch.uint8, device="cuda")
        futures = []
        for n, out in enumerate(outs):
            source.copy_(torch.from_numpy(frame(n)))
            futures.append(segmenter.submit(source, out=out, cuda_stream=stream))
    for n, future in enumerate(futures):
        assert_mask_of(future.result().cpu().numpy(), frame(n))


def test_nv12_matches_the_host(segmenter):
    from mfnet.runtime.yuv import LUMA, rgb_from_yuv_matrix

    planes = np.full((72, 64), 150, np.uint8)
    planes[48:, ::2] = 90
    rgb = (rgb_from_yuv_matrix(LUMA["nv12"]) @ (150, 90, 150, 1)).round().astype(np.uint8)
    mask = segmenter.predict(torch.from_numpy(planes).cuda(), format="nv12")
    assert_mask_of(mask, np.broadcast_to(rgb, (48, 64, 3)))


def test_every_batch_size_has_a_graph(segmenter):
    assert segmenter.pipeline.capture_error is None


def test_a_network_that_cannot_be_captured_still_runs():
    mix = torch.tensor(toy.MIX).cuda()

    def network(images):
        images.sum().item()  # a wait for the GPU, which a capture forbids
        return ((images * mix).sum(3) - 2.5)[:, None]

    with cuda.opening(0) as device:
        engine = TorchEngine(network, toy.SIZE, device)
    with mfnet.Segmenter.over(GpuPipeline(engine, toy.SIZE, 2)) as segmenter:
        assert "captur" in segmenter.pipeline.capture_error
        assert_mask_of(segmenter.predict(frame(0)), frame(0))
