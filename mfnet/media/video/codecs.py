"""Choosing codecs: NVDEC and NVENC where they open, and software where they do not.

The NVIDIA side is not yet run on a GPU.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import av
from av.codec.hwaccel import HWAccel, HWDevice

# NVENC's presets run from p1, the fastest, to p7, as x264's do.
PRESETS = ("ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow")


@dataclass(frozen=True)
class Encoding:
    preset: str = "veryfast"
    crf: int = 20
    gpu: int | None = 0  # None keeps to software

    def options(self, codec: str) -> dict[str, str]:
        if codec == "libx264":
            return {"preset": self.preset, "crf": str(self.crf)}
        if codec == "libvpx-vp9":
            return {"crf": str(self.crf + 10), "b": "0", "deadline": "realtime", "cpu-used": "6"}
        if codec == "h264_nvenc":
            preset = f"p{PRESETS.index(self.preset) + 1}"
            return {"preset": preset, "cq": str(self.crf), "b": "0", "gpu": str(self.gpu)}
        return {}


@cache
def _gpu_opens(gpu: int | None) -> bool:
    try:
        return gpu is not None and HWDevice("cuda", str(gpu)) is not None
    except (av.FFmpegError, ValueError):  # no driver, no such card, or a PyAV without CUDA
        return False


def nvdec(gpu: int | None) -> HWAccel | None:
    """PyAV itself falls back to software for a stream that the card cannot decode."""
    return HWAccel("cuda", str(gpu), allow_software_fallback=True) if _gpu_opens(gpu) else None


def h264_encoder(encoding: Encoding, shape: tuple[int, int], format: str) -> str:
    """NVENC is tried at the real size: a card limits sizes and sessions, and some have none."""
    if not encoding.crf or not _gpu_opens(encoding.gpu):  # only x264 takes 0 as lossless
        return "libx264"
    try:
        trial = av.CodecContext.create("h264_nvenc", "w")
        trial.height, trial.width = shape
        trial.pix_fmt, trial.time_base = format, Fraction(1, 30)
        trial.options = dict(encoding.options("h264_nvenc"))
        trial.open()
    except (av.FFmpegError, ValueError):
        return "libx264"
    return "h264_nvenc"
