"""What callers may pass as a frame or as `out=`, checked once and put in one form."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image

from mfnet.engines.cuda import LEGACY_STREAM
from mfnet.errors import InputError
from mfnet.media.images import Pixels, check_size, rgb_from_pillow
from mfnet.runtime.yuv import LUMA, Planes, planes_of_nv12, planes_of_video_frame

Format = Literal["rgb", "bgr", "nv12", "nv12-bt601"]
FORMATS = get_args(Format)
_ACCEPTED = (
    "accepted are uint8 arrays of height x width x 3 (NV12: 1.5 height x width, both even) "
    "on the host or the GPU, Pillow images and PyAV frames"
)
_DLPACK_CUDA = (2, 13)  # device and managed memory
# By whether a player transposes the picture, and whether it then flips it top to bottom.
_TURNS = {(False, False): 0, (True, True): 1, (False, True): 2, (True, False): 3}


@dataclass(frozen=True)
class DeviceArray:
    """Someone else's bytes on a GPU. `owner` keeps them alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writeable: bool
    produced_on: int | None  # a stream that we have yet to wait for
    owner: object


Array = Pixels | DeviceArray


@dataclass(frozen=True)
class Frame:
    pixels: Array | Planes  # planes only on the way to a CPU engine
    format: Format
    shape: tuple[int, int]  # the picture's height and width, as it is stored
    out: Array | None = None  # of `shape`
    result: Any = None  # what the caller gets back, where that is not a new array
    # The network sees phone video upright, so many quarter turns anticlockwise from here.
    # The mask lies over the pixels as they are stored.
    turns: int = 0
    lazy: bool = False  # the result is a Prediction

    def planes(self) -> Planes | None:
        if isinstance(self.pixels, np.ndarray) and self.format in LUMA:
            return planes_of_nv12(self.pixels, LUMA[self.format])
        return self.pixels if isinstance(self.pixels, Planes) else None

    def upright(self) -> "Frame":
        """This RGB frame and its mask, through views that are turned as the network needs."""
        if not self.turns:
            return self
        pixels = np.rot90(np.asarray(self.pixels), self.turns)
        turned = replace(self, pixels=pixels, shape=pixels.shape[:2], turns=0)
        if self.lazy:
            return turned
        out = np.empty(self.shape, np.uint8) if self.out is None else np.asarray(self.out)
        result = out if self.result is None else self.result
        return replace(turned, out=np.rot90(out, self.turns), result=result)


def stream_handle(stream: Any) -> int | None:
    """From an integer, or a stream of PyTorch, CuPy, PyCUDA or cuda.core."""
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for name in ("cuda_stream", "ptr", "handle"):
        stream = getattr(stream, name, stream)
    return int(stream) or LEGACY_STREAM


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _device_array(
    source: object, address: int, shape: Any, strides: Any, dtype: Any, read_only: bool, stream: Any
) -> DeviceArray:
    layout = tuple(shape), tuple(strides or dense_strides(shape)), np.dtype(dtype)
    return DeviceArray(address, *layout, not read_only, stream, source)


def _array(source: Any, stream: int | None) -> Array:
    """A view of `source`. `stream` is the one that will read it; None if there is no GPU."""
    if isinstance(source, np.ndarray):
        return source
    dlpack = hasattr(source, "__dlpack_device__")
    if dlpack and source.__dlpack_device__()[0] not in _DLPACK_CUDA:
        return np.asarray(source)
    if not dlpack and not hasattr(source, "__cuda_array_interface__"):
        raise InputError(f"got a {type(source).__name__}; {_ACCEPTED}")
    if stream is None:
        raise InputError("got GPU memory, but this bundle runs on the CPU; copy it to the host")
    if dlpack:  # the producer orders its own work before `stream`
        from cuda.core.utils import StridedMemoryView

        view = StridedMemoryView.from_dlpack(source, stream)
        return _device_array(
            view, view.ptr, view.shape, view.strides, view.dtype, view.readonly, None
        )
    face = source.__cuda_array_interface__
    (address, read_only), producer = face["data"], face.get("stream") or LEGACY_STREAM
    layout = face["shape"], face.get("strides"), face["typestr"]
    return _device_array(source, int(address), *layout, read_only, producer)


def _picture_shape(pixels: Array, format: Format) -> tuple[int, int]:
    shape = pixels.shape
    if pixels.dtype == np.uint8:
        if format not in LUMA and len(shape) == 3 and shape[2] == 3:
            return shape[0], shape[1]
        flat = len(shape) > 1 and shape[2:] in ((), (1,))
        if format in LUMA and flat and shape[0] % 3 == shape[1] % 2 == 0:
            return shape[0] * 2 // 3, shape[1]
    raise InputError(f"got {pixels.dtype} of shape {tuple(shape)} as {format}; {_ACCEPTED}")


def _checked_out(out: Any, shape: tuple[int, int], stream: int | None) -> Array:
    view = _array(out, stream)
    writeable = view.writeable if isinstance(view, DeviceArray) else view.flags.writeable
    if view.dtype != np.uint8 or tuple(view.shape) != shape or not writeable:
        raise InputError(
            f"out is {view.dtype} of shape {tuple(view.shape)}; "
            f"it must be writeable uint8 of {shape}"
        )
    return view


def _from_video(source: Any, *, yuv: bool, on_gpu: bool) -> Frame:
    from mfnet.media.video.planes import orientation

    transposed, _, flipped = orientation(source)  # a mirror image is as good to the network
    turns = _TURNS[transposed, flipped]
    shape = source.height, source.width
    check_size(source.width, source.height)
    planes = planes_of_video_frame(source) if yuv else None
    if planes and not on_gpu:
        return Frame(planes, "rgb", shape, turns=turns)
    if planes and not turns and (packed := planes.as_nv12()):
        return Frame(*packed, shape)
    return Frame(source.to_ndarray(format="rgb24"), "rgb", shape, turns=turns)


def _from_array(source: Any, format: Format, stream: int | None) -> Frame:
    pixels = _array(source, stream)
    shape = _picture_shape(pixels, format)
    check_size(shape[1], shape[0])
    return Frame(pixels, format, shape)


def as_frame(
    source: Any, format: Format, out: Any, stream: int | None, *, yuv: bool, lazy: bool
) -> Frame:
    """`stream` will read GPU memory; None if there is no GPU. `yuv` keeps a PyAV frame's planes."""
    if format not in FORMATS:
        raise InputError(f"the format {format!r} is unknown; accepted: {', '.join(FORMATS)}")
    if isinstance(source, Image.Image):
        check_size(*source.size)
        frame = _from_array(rgb_from_pillow(source), "rgb", stream)
    elif isinstance(source, getattr(sys.modules.get("av"), "VideoFrame", ())):
        frame = _from_video(source, yuv=yuv, on_gpu=stream is not None)
    else:
        frame = _from_array(source, format, stream)
    if out is None:
        return replace(frame, lazy=lazy)
    if lazy:
        raise InputError("a lazy result has no mask to write; leave out `out` or `lazy`")
    view = _checked_out(out, frame.shape, stream)
    if frame.turns and isinstance(view, DeviceArray):
        raise InputError("a rotated PyAV frame cannot have its mask on the GPU; leave out `out`")
    return replace(frame, out=view, result=out)
