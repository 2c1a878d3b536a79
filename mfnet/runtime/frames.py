"""What callers may pass as a frame or as `out=`, checked once and put in one form."""

import math
import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image

from mfnet.engines.cuda import LEGACY_STREAM
from mfnet.errors import InputError
from mfnet.media.images import Pixels, check_size, rgb_from_pillow

Format = Literal["rgb", "bgr", "nv12", "nv12-bt601"]
FORMATS = ("rgb", "bgr", "nv12", "nv12-bt601")
# The shares of red and blue in luma. NV12 is taken to be of limited range, as decoders give it.
LUMA = {"nv12": (0.2126, 0.0722), "nv12-bt601": (0.299, 0.114)}
_ACCEPTED = (
    "accepted are uint8 arrays of height x width x 3 (NV12: 1.5 height x width, both even) "
    "on the host or the GPU, Pillow images and PyAV frames"
)
_DLPACK_CUDA = (2, 13)  # device and managed memory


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
    pixels: Array
    format: Format
    shape: tuple[int, int]  # height and width of the picture as the network sees it
    out: Array | None  # of `shape`
    result: Any  # what the caller gets back, where that is not a new array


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


def as_frame(source: Any, format: Format, out: Any, stream: int | None) -> Frame:
    if format not in FORMATS:
        raise InputError(f"the format {format!r} is unknown; accepted: {', '.join(FORMATS)}")
    turns = 0
    if isinstance(source, Image.Image):
        check_size(*source.size)
        source, format = rgb_from_pillow(source), "rgb"
    elif "av" in sys.modules and isinstance(source, sys.modules["av"].VideoFrame):
        turns = round(source.rotation / 90) % 4
        source, format = source.to_ndarray(format="rgb24"), "rgb"
    pixels = _array(source, stream)
    shape = _picture_shape(pixels, format)
    check_size(shape[1], shape[0])
    view = None if out is None else _checked_out(out, shape, stream)
    if not turns:
        return Frame(pixels, format, shape, view, out)
    # The network sees phone video upright; the mask lies over the pixels as they are stored.
    if isinstance(view, DeviceArray):
        raise InputError("a rotated PyAV frame cannot have its mask on the GPU; leave out `out`")
    if view is None:
        out = view = np.empty(shape, np.uint8)
    upright = np.rot90(view, turns)
    return Frame(
        np.rot90(source, turns), format, (upright.shape[0], upright.shape[1]), upright, out
    )


def rgb_from_yuv_matrix(format: str) -> np.ndarray[Any, Any]:
    """3 x 4, to be applied to (Y, U, V, 1)."""
    red, blue = LUMA[format]
    green = 1 - red - blue
    u, v = 2 * (1 - blue), 2 * (1 - red)
    matrix = np.array([[1, 0, v], [1, -u * blue / green, -v * red / green], [1, u, 0]])
    matrix *= (255 / 219, 255 / 224, 255 / 224)
    return np.column_stack([matrix, -matrix @ (16, 128, 128)])
