"""Which frames may be in flight, and which is dropped when there is no room."""

import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from mfnet.runtime.futures import MaskFuture

# 600 MB of RGB: three batches of eight 4K frames, or two of the largest pictures.
MAX_PENDING_PIXELS = 200_000_000
_TURNS_REMEMBERED = 64  # enough to tell a busy camera from a quiet one


@dataclass(eq=False)
class Request:
    future: MaskFuture
    pixels: int
    camera: int  # the hash of whoever's share of the engine it counts towards
    droppable: bool
    # Held throughout `submit`. Ctrl-C can skip any line of clean-up, but not a lock's release.
    submitting: threading.Lock = field(default_factory=threading.Lock)
    thread: int = field(default_factory=threading.get_ident)
    staged: Any = None
    deadline: float = 0


class Admission:
    """A request waits in `line`, is `staging`, is `queued`, then is `running`.

    The caller holds one lock around every use.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.line: list[Request] = []
        self.staging: list[Request] = []
        self.queued: list[Request] = []
        self.running: list[Request] = []
        self._turns: deque[int] = deque(maxlen=_TURNS_REMEMBERED)

    def in_flight(self) -> list[Request]:
        return self.staging + self.queued + self.running

    def forget_abandoned(self) -> None:
        """Those whose `submit` has ended without queueing them."""
        for requests in (self.line, self.staging):
            requests[:] = [request for request in requests if request.submitting.locked()]

    def admits(self, request: Request) -> bool:
        """Room is given in order of arrival, so that a quick caller cannot starve a slow one."""
        sharing = self.in_flight() + self.line[: self.line.index(request) + 1]
        pixels = sum(other.pixels for other in sharing)
        return len(sharing) <= (self._capacity if pixels <= MAX_PENDING_PIXELS else 1)

    def victim(self, newcomer: Request) -> Request | None:
        """The oldest frame not yet started of the camera that has lately had most of the engine.

        That is the newcomer itself if its camera has no other. None: the newcomer must wait.
        """
        candidates = [request for request in self.queued if request.droppable]
        if not candidates:
            return None
        if newcomer.droppable:
            candidates.append(newcomer)
        shares = Counter(self._turns) + Counter(request.camera for request in self.queued)
        return max(candidates, key=lambda request: shares[request.camera])

    def start(self, most: int) -> list[Request]:
        batch, self.queued = self.queued[:most], self.queued[most:]
        self.running += batch
        self._turns.extend(request.camera for request in batch)
        return batch
