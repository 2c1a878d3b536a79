"""Using a video's neighbouring frames: steadier masks, and fewer runs of the network."""

from typing import Literal

Temporal = Literal["off", "smooth", "fast"]
