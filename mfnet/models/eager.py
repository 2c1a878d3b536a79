"""Running a network in PyTorch itself."""

from contextlib import AbstractContextManager

import torch

from mfnet.media.images import Pixels, Size
from mfnet.models.blocks import Network
from mfnet.models.predictor import Predictor


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes it natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def fast_autocast(device: torch.device) -> torch.autocast:
    """Mixed precision in BF16 where that is quicker, else plain FP32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def true_fp32() -> AbstractContextManager[None]:
    """For a reference on a GPU, where cuDNN would otherwise round its convs' inputs to TF32."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def eager_mask(model: Network, rgb: Pixels, size: Size) -> Pixels:
    """HxWx3 RGB to the HxW map of probability x 255."""
    return Predictor(model, size, output=0).mask(rgb)
