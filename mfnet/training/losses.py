"""The papers' losses. Maps are Nx1xHxW; targets lie in 0..1 and may be soft."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mfnet.models.blocks import Network
from mfnet.training.recipe import Recipe

_PIXELS = (1, 2, 3)


def box_mean(x: Tensor, side: int) -> Tensor:
    """The mean over a zero-padded square, at a cost that does not grow with the square."""
    x = F.pad(x, (side // 2 + 1, side // 2) * 2).cumsum(3)
    x = (x[..., side:] - x[..., :-side]).cumsum(2)
    return (x[:, :, side:] - x[:, :, :-side]) / side**2


def edge_band(mask: Tensor, side: int) -> Tensor:
    """1 where a square of `side` holds both object and background. The frame is no edge."""
    solid = (mask > 0.5).float()
    least = 0.5 / side**2
    return ((box_mean(solid, side) > least) & (box_mean(1 - solid, side) > least)).float()


def _weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (weight * values).sum(_PIXELS) / weight.sum(_PIXELS).clamp(min=1)


def _iou_loss(probability: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    shared = (weight * probability * target).sum(_PIXELS)
    union = (weight * (probability + target)).sum(_PIXELS) - shared
    return 1 - (shared + 1) / (union + 1)


def bce_and_iou(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Each pixel is weighted before averaging, as the paper states it."""
    bce = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return (_weighted_mean(bce, weight) + _iou_loss(logits.sigmoid(), target, weight)).mean()


def adaptive_pixel_intensity(probability: Tensor, target: Tensor) -> Tensor:
    """BCE, IoU and L1, with more weight on target pixels unlike their surroundings (TRACER)."""
    contrast = torch.stack([(box_mean(target, side) - target).abs() for side in (3, 15, 31)])
    weight = 1 + 0.5 * contrast.sum(0) * target
    bce = F.binary_cross_entropy(probability.clamp(1e-6, 1 - 1e-6), target, reduction="none")
    pixelwise = _weighted_mean(bce + (probability - target).abs(), weight)
    return (pixelwise + _iou_loss(probability, target, weight)).mean()


def total_loss(maps: Sequence[Tensor], mask: Tensor, *, edges: bool, eroded: bool) -> Tensor:
    """The loss over a network's outputs, of which the last is the edge map if `edges`.

    MFNet weights hard pixels on every output. Eroded supervision (CINet) is plain on the
    prediction and leaves the band along the outline out of the side outputs.
    """
    logits = [x.float() for x in maps]
    if eroded:
        main, side = torch.ones_like(mask), 1 - edge_band(mask, 7)
    else:
        main = side = 1 + 5 * (box_mean(mask, 31) - mask).abs()
    loss = adaptive_pixel_intensity(logits.pop(), edge_band(mask, 5)) if edges else 0
    losses = [bce_and_iou(x, mask, side if index else main) for index, x in enumerate(logits)]
    return torch.stack(losses).sum() + loss


def batch_loss(
    model: Network, images: Tensor, tokens: Tensor | None, masks: Tensor, recipe: Recipe
) -> Tensor:
    """The maps are judged before presence caps them, so neither can hide the other's errors."""
    maps, presence = model.decode(model.features(images, tokens))
    masks = F.avg_pool2d(masks, recipe.loss_stride)
    with torch.autocast(masks.device.type, enabled=False):
        outputs = model.enlarge([x.float() for x in maps], masks.shape[2:])
        loss = total_loss(outputs, masks, edges=model.predicts_edges, eroded=recipe.eroded)
        if presence is None:
            return loss
        holds_object = (masks.amax(dim=(2, 3), keepdim=True) > 0.5).float()
        return loss + F.binary_cross_entropy_with_logits(presence.float(), holds_object)
