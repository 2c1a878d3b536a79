import numpy as np
import pytest

import mfnet
from mfnet.media.images import resize_like_authors
from mfnet.runtime.segmenter import pipeline_for
from tests.support import toy


@pytest.mark.parametrize(
    ("precision", "exact", "most"),
    [("fp32", False, 0), ("fp16", True, 0), ("fp16", False, 0.05), ("int8", False, 0.25)],
)
def test_tighter_budgets_get_nearer_to_pillows_bytes(precision, exact, most):
    seen, rgb = [], toy.frame(0, (300, 400))
    engine = toy.ToyEngine(lambda images: seen.append(images[0]) or toy.network(images))
    with mfnet.Segmenter.over(pipeline_for(engine, toy.SIZE, 1, precision, exact=exact)) as opened:
        opened.predict(rgb)
    assert np.mean(seen[0] != resize_like_authors(rgb, toy.SIZE)) <= most
