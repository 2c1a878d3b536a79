import threading

import pytest

import mfnet
from mfnet.engines import targets
from tests.support import toy
from tests.support.device_double import DoubleEngine


@pytest.fixture(params=["cpu", "gpu"])
def open_segmenter(request, toy_bundle, monkeypatch, double):
    opened, earlier = [], set(threading.enumerate())

    def make(network=toy.network, *, exact=True, **options):
        def load(bundle, placement):
            if request.param == "cpu":
                return toy.ToyEngine(lambda images: running[0](images))
            return DoubleEngine(double, lambda images: running[0](images), toy.SIZE)

        running = [toy.network]  # `network` takes over once the bundle has passed its check
        monkeypatch.setattr(targets, "load", load)
        segmenter = mfnet.Segmenter(toy_bundle, **options)
        running[0], segmenter.pipeline.exact = network, exact
        opened.append(segmenter._batcher)
        return segmenter

    yield make
    for batcher in opened:
        batcher.close()
    assert not double.live and not double.memory
    assert not [t for t in set(threading.enumerate()) - earlier if t.name == "mfnet-worker"]
