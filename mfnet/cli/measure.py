"""python -m mfnet.cli.measure: the figures in docs/performance.md that `mfnet benchmark` lacks."""

import json
from pathlib import Path

from mfnet.cli.main import application
from mfnet.cli.process import run
from mfnet.errors import MfnetError
from mfnet.files import write_text


def video(bundle: Path, frames: Path, count: int = 480, seconds: float = 15) -> None:
    """Streaming and `mfnet video` at 480p, 1080p and 4K, on clips made from a frame folder."""
    from mfnet.benchmarks.video import video_figures

    print(json.dumps(video_figures(bundle, frames, count, seconds), indent=2))


def soak(bundle: Path, frames: int = 20_000, threads: int = 8) -> None:
    """Check that masks match their frames, and that memory stays level, under load."""
    from mfnet.benchmarks.soak import soak as run_soak
    from mfnet.runtime.segmenter import Segmenter

    with Segmenter(bundle) as segmenter:
        print(json.dumps(found := run_soak(segmenter, frames, threads)))
    if found["wrong"] or not found["level"]:
        raise MfnetError("masks were mixed up, or memory grew")


def kernels(bundle: Path, calibration: Path) -> None:
    """Count a TensorRT-RTX bundle's kernels, and a plain export's."""
    from mfnet.benchmarks.kernels import kernel_counts

    print(json.dumps(kernel_counts(bundle, calibration)))


def empty_frames(data: Path, checkpoint: Path | None = None) -> None:
    """Count the object-free crops of a labelled set in which a model finds an object."""
    from mfnet.benchmarks.empty_frames import false_alarms

    print(json.dumps(false_alarms(checkpoint, data)))


def gpu_check(
    checkpoint: Path | None = None,
    images: Path | None = None,
    calibration: Path | None = None,
    output: Path = Path("gpu-check.json"),
) -> None:
    """Test, export, benchmark and soak every GPU backend. Run it in the checkout."""
    from mfnet.benchmarks.gpu_check import Inputs, check

    inputs = Inputs(checkpoint, images, calibration)
    failed = check(inputs, lambda report: write_text(output, json.dumps(report, indent=2)))
    print(f"wrote {output}, which holds no picture, path or name of yours")
    if failed:
        raise MfnetError(f"these steps failed: {', '.join(failed)}")


if __name__ == "__main__":
    run(application(video, soak, kernels, empty_frames, gpu_check))
