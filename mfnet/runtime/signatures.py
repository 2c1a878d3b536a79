"""The types in the Segmenter's overloads, by which a result follows `lazy` and `out`."""

from collections.abc import Awaitable, Hashable
from concurrent.futures import Future
from typing import TypedDict

from mfnet.runtime.frames import Format
from mfnet.runtime.temporal import Temporal


class Pending[Result](Future[Result], Awaitable[Result]):
    """What a type checker knows of `submit`'s future."""


class FrameOptions(TypedDict, total=False):
    format: Format
    cuda_stream: object


class PredictOptions(FrameOptions, total=False):
    tile: bool | int


class SubmitOptions(FrameOptions, total=False):
    camera: Hashable


class AsyncOptions(PredictOptions, SubmitOptions, total=False):
    pass


class StreamOptions(FrameOptions, total=False):
    temporal: Temporal
    lookahead: int | None
    same_thread: bool
