"""Using a video's neighbouring frames: steadier masks, and fewer runs of the network."""

from typing import Literal

Temporal = Literal["off", "smooth", "fast"]
# The most frames from one key frame to the next while anything moves. Logits that come from both
# sides stay good for twice as long.
LIVE_GAP, FILE_GAP = 3, 6
