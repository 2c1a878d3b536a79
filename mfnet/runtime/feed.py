"""One caller's way into the queue."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from mfnet.runtime.batching import Batcher
from mfnet.runtime.frames import DeviceArray, Format, Frame, as_frame, stream_handle
from mfnet.runtime.futures import MaskFuture
from mfnet.runtime.reading import Answer


@dataclass(eq=False)
class Feed:
    """As a stream's schedule, it runs every frame by itself: `temporal="off"`."""

    batcher: Batcher
    format: Format
    cuda_stream: Any
    lazy: bool
    delay: float
    camera: Hashable
    droppable: bool
    seen_on_host: bool = False  # whether the latest frame was in host memory

    def checked(self, source: Any, out: Any = None) -> Frame:
        pipeline = self.batcher.pipeline
        reader = pipeline.upload_stream  # the stream that will read GPU memory, if there is a GPU
        if reader and self.cuda_stream is not None:
            reader = stream_handle(self.cuda_stream)
        frame = as_frame(source, self.format, out, reader, yuv=not pipeline.exact, lazy=self.lazy)
        self.seen_on_host = not isinstance(frame.pixels, DeviceArray)
        return frame

    def queue(self, frame: Frame) -> MaskFuture:
        stream = stream_handle(self.cuda_stream)
        return self.batcher.submit(frame, stream, self.delay, self.camera, droppable=self.droppable)

    def submit(self, source: Any, out: Any = None) -> MaskFuture:
        """A frame that cannot be used fails its own future."""
        self.batcher.check_open()
        try:
            frame = self.checked(source, out)
        except Exception as error:
            return self.batcher.failed(error)
        return self.queue(frame)

    def add(self, source: Any) -> list[Answer]:
        future = self.submit(source)
        return [Answer(future, future.result)]

    def end(self) -> list[Answer]:
        return []
