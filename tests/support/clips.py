"""Writing and reading small videos."""

from fractions import Fraction

import av
import cv2
import numpy as np

from tests.support.toy import frame


def picture(index, shape=(48, 64)):
    return cv2.GaussianBlur(frame(index, shape), (0, 0), 3)


def write_clip(
    path,
    times,
    *,
    base=Fraction(1, 30),
    shape=(48, 64),
    pixels="yuv420p",
    audio=None,
    rotation=0,
    full_range=False,
    options=None,
):
    with av.open(path, "w", options=options) as container:
        video = container.add_stream("libx264", 30, {"crf": "8"})
        context = video.codec_context
        context.height, context.width, context.pix_fmt = *shape, pixels
        video.time_base = context.time_base = base
        context.color_range = level = 2 if full_range else 1
        if rotation:
            video.set_display_rotation(rotation)
        if audio:
            track = container.add_stream(audio, 48000, layout="mono")
            tone = (9000 * np.sin(np.arange(int(48000 * times[-1] * base)) / 20)).astype(np.int16)
            sound = av.AudioFrame.from_ndarray(tone[None], layout="mono")
            sound.sample_rate, sound.pts = 48000, 0
            container.mux([*track.encode(sound), *track.encode(None)])
        for index, pts in enumerate(times):
            coded = av.VideoFrame.from_ndarray(picture(index, shape)).reformat(
                format=pixels, dst_color_range=level
            )
            coded.pts, coded.time_base = pts, base
            container.mux(video.encode(coded))
        container.mux(video.encode(None))
    return path


def read_clip(path, format="gray"):
    """Exact times, and pictures."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return [f.pts * f.time_base for f in frames], [f.to_ndarray(format=format) for f in frames]


def read_sound(path):
    with av.open(path) as container:
        return np.concatenate([f.to_ndarray()[0] for f in container.decode(audio=0)])
