"""Checking an engine on a library or hardware that parity was not run on."""

from mfnet.bundle import Bundle
from mfnet.media.images import Pixels, resize_like_authors
from mfnet.runtime.pipeline import Pipeline
from mfnet.runtime.reference import check_answers


def check_on_load(bundle: Bundle, pipeline: Pipeline) -> None:
    from mfnet.runtime.host import mask_from_logits

    def segment(rgb: Pixels) -> Pixels:
        logits = pipeline.logits(resize_like_authors(rgb, bundle.manifest.size)[None].copy())
        return mask_from_logits(logits[0, 0], (rgb.shape[0], rgb.shape[1]))

    if bundle.manifest.parity.get("executor") != pipeline.description:
        check_answers(bundle, lambda frames: map(segment, frames), pipeline.description)
