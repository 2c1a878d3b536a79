"""Writing and reading small videos."""

from fractions import Fraction

import av
import cv2
import numpy as np

from tests.support.toy import expected_mask, frame

X264 = {"crf": "8", "preset": "veryfast", "sc_threshold": "0"}  # key frames only where asked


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
    codec="libx264",
    mirror=False,
    keys=250,
    sound_times=lambda index, pts: pts,
):
    """`sound_times` may move each sound packet, or leave it out with None."""
    with av.open(path, "w", options=options) as container:
        video = container.add_stream(codec, 30, X264 if codec == "libx264" else {})
        context = video.codec_context
        context.height, context.width, context.pix_fmt = *shape, pixels
        video.time_base = context.time_base = base
        context.color_range = level = 2 if full_range else 1
        context.gop_size = keys
        if rotation or mirror:
            video.set_display_rotation(rotation, hflip=mirror)
        if audio:
            track = container.add_stream(audio, 48000, layout="mono")
            start, end = (int(48000 * pts * base) for pts in (times[0], times[-1]))
            tone = (9000 * np.sin(np.arange(end - start) / 20)).astype(np.int16)
            sound = av.AudioFrame.from_ndarray(tone[None], layout="mono")
            sound.sample_rate, sound.pts = 48000, start
            for index, packet in enumerate([*track.encode(sound), *track.encode(None)]):
                packet.pts = packet.dts = sound_times(index, packet.pts)
                if packet.pts is not None:
                    container.mux(packet)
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


def assert_masks(masks, pictures):
    for mask, rgb in zip(masks, pictures, strict=True):
        assert np.abs(mask.astype(int) - expected_mask(rgb)).mean() < 6  # 4:2:0 costs 4


def read_sound(path):
    with av.open(path) as container:
        return np.concatenate([f.to_ndarray()[0] for f in container.decode(audio=0)])
