"""Everything that decides a network's shape. Checkpoints we write carry one of these."""

from dataclasses import dataclass
from typing import Any, Literal

from mfnet.errors import InputError

MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)
MAX_SIZE = 2048
DINOV2 = "vit_small_patch14_dinov2.lvd142m"


def check_input_size(size: int) -> None:
    if size % 32 or not 64 <= size <= MAX_SIZE:
        raise InputError(f"size is {size}; it must be a multiple of 32 from 64 to {MAX_SIZE}")


@dataclass(frozen=True)
class ModelConfig:
    name: str = "mfnet"
    architecture: Literal["mfnet", "cinet"] = "mfnet"
    backbone: str = "res2net50d"
    size: int = 416
    decoder_width: int = 64
    # MFNet
    widths: tuple[int, ...] = (64, 256, 512, 512)
    edge_widths: tuple[int, ...] = (64, 256)
    gate_kernel: int = 3
    heads: int = 8
    expansion: int = 4
    dropout: float = 0.5
    edge_levels: tuple[int, ...] = (3, 5)  # empty: no edge guidance
    current_branch: bool = True
    adjacent_branches: bool = True
    refinement: Literal["context", "plain", "direct", "none"] = "context"
    presence: bool = False  # an image-level logit, which caps the prediction's
    # CINet
    interactions: int = 2

    def __post_init__(self) -> None:
        check_input_size(self.size)

    @property
    def input_size(self) -> tuple[int, int]:
        return self.size, self.size


MODELS = {
    "mfnet": ModelConfig(),
    "mfnet-s": ModelConfig(
        name="mfnet-s",
        backbone="efficientnet_b0.ra_in1k",
        size=288,
        decoder_width=32,
        widths=(16, 32, 64, 128),
        edge_widths=(16, 32),
        gate_kernel=1,
        heads=2,
        expansion=1,
        dropout=0.0,
        presence=True,
    ),
    "mfnet-v": ModelConfig(
        name="mfnet-v",
        backbone=DINOV2,
        size=384,
        decoder_width=32,
        widths=(16, 64, 64, 64),
        edge_widths=(16, 16),
        edge_levels=(2, 3),
        gate_kernel=1,
        heads=2,
        expansion=1,
        dropout=0.0,
        presence=True,
    ),
    "cinet": ModelConfig(name="cinet", architecture="cinet", backbone="resnet50.a1_in1k"),
}

_NO_INTEGRATION = {"current_branch": False, "adjacent_branches": False}
# The numbered rows of the MFNet paper's tables 2 to 4, as changes to the full model (row 4).
ABLATIONS: dict[int, dict[str, Any]] = {
    1: {**_NO_INTEGRATION, "refinement": "none", "edge_levels": ()},
    2: {"refinement": "none", "edge_levels": ()},
    3: {"edge_levels": ()},
    4: {},
    5: {"edge_levels": (1, 2)},
    6: {"edge_levels": (1, 5)},
    7: {"edge_levels": (2, 5)},
    8: {"current_branch": False},
    9: {"adjacent_branches": False},
    10: {"refinement": "direct"},
    11: {"refinement": "plain"},
}
