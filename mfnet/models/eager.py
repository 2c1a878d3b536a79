"""The reference that every engine is judged by: FP32 PyTorch behind the authors' own steps."""

import numpy as np
import torch
import torch.nn.functional as F

from mfnet.media.images import Pixels, Size, resize_like_authors
from mfnet.models.blocks import Network, normalise


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_autocast(device: torch.device) -> torch.autocast:
    """Mixed precision in BF16 where the hardware computes it natively, else plain FP32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


@torch.inference_mode()
def eager_mask(model: Network, rgb: Pixels, size: Size) -> Pixels:
    """HxWx3 RGB to the HxW map of probability x 255. It shares no code with the runtime."""
    pixels = torch.from_numpy(resize_like_authors(rgb, size)[None].copy())
    logits = model(normalise(pixels.to(next(model.parameters()).device)))[0].float()
    logits = F.interpolate(logits, size=rgb.shape[:2], mode="bilinear", align_corners=False)
    return np.asarray((logits[0, 0].sigmoid() * 255).round().byte().cpu())
