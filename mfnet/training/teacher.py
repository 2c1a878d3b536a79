"""A teacher's maps for distillation, computed once and kept on disk."""

from collections.abc import Sequence
from pathlib import Path

from mfnet.files import sha256
from mfnet.media.folders import Sample
from mfnet.media.images import read_image, write_png
from mfnet.models.checkpoint import checkpoint_file, load_model
from mfnet.models.eager import best_device, eager_mask, fast_autocast
from mfnet.progress import progress


def teacher_name(checkpoint: Path, ema: bool | None) -> str:
    return f"{sha256(checkpoint_file(checkpoint))[:16]}-{'ema' if ema else 'default'}"


def teacher_maps(
    checkpoint: Path, samples: Sequence[Sample], cache: Path, *, ema: bool | None = None
) -> list[Path]:
    """One PNG a sample, named by the content of teacher and picture, so none can go stale."""
    device = best_device()
    teacher = load_model(checkpoint, ema=ema).to(device)
    folder = cache / teacher_name(checkpoint, ema)
    paths = [folder / f"{sha256(sample.image)[:24]}.png" for sample in samples]
    missing = {path: s for path, s in zip(paths, samples, strict=True) if not path.exists()}
    with fast_autocast(device):
        for path, sample in progress(missing.items(), "teacher"):
            write_png(
                path, eager_mask(teacher, read_image(sample.image), teacher.config.input_size)
            )
    return paths
