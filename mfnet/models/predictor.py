"""Any one-mask network in the form of a bundle: RGB bytes in, one channel of logits out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mfnet.errors import InputError, MfnetError, first_line
from mfnet.media.images import Pixels, Size, resize_like_authors
from mfnet.models.blocks import Normalisation

# Nearer to 1 than this, FP32 no longer tells a probability's logit to within 0.01.
LEAST_PROBABILITY = 1e-5


def _outputs(result: Any) -> dict[str, Tensor]:
    """Every tensor that a network returned, by its place: '3', 'out' or 'masks.0'."""
    if isinstance(result, Tensor):
        return {"": result}
    if isinstance(result, Mapping | tuple | list):
        items = result.items() if isinstance(result, Mapping) else enumerate(result)
        return {
            f"{key}.{inner}".rstrip("."): tensor
            for key, item in items
            for inner, tensor in _outputs(item).items()
        }
    return {}


def _shape(tensor: Tensor) -> str:
    return " x ".join(map(str, tensor.shape))


def _prediction(result: Any, output: int | str | None) -> Tensor:
    outputs = _outputs(result)
    names = list(outputs)
    if str(output) in outputs:
        return outputs[str(output)]
    if isinstance(output, int) and -len(names) <= output < len(names):
        return outputs[names[output]]
    if output is None and len(names) == 1:
        return outputs[names[0]]
    if not outputs:
        raise InputError(f"the network returns a {type(result).__name__} with no tensor in it")
    listed = ", ".join(f"{name or 0} ({_shape(tensor)})" for name, tensor in outputs.items())
    problem = "several outputs" if output is None else f"no output {output!r}"
    raise InputError(f"the network has {problem}; choose the prediction with --output: {listed}")


class Predictor(nn.Module):
    """N x H x W x 3 uint8 to N x 1 x H x W float32, by the unmodified `network`.

    A prediction of two channels is taken for background and object. One that is smaller than the
    input is enlarged.
    """

    def __init__(
        self,
        network: nn.Module,
        size: Size,
        *,
        output: int | str | None = None,
        probabilities: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.size = network, size
        self.output, self.probabilities = output, probabilities
        self.normalisation = Normalisation(mean, std).to(self._weight().device)

    def _weight(self) -> Tensor:
        return next(self.network.parameters(), torch.zeros(()))

    def logits_of(self, prediction: Tensor) -> Tensor:
        x = prediction[:, None] if prediction.ndim == 3 else prediction
        if x.ndim != 4 or x.shape[1] > 2 or min(x.shape[2:]) < 2 or not x.is_floating_point():
            raise InputError(
                f"the prediction is {_shape(prediction)} of {x.dtype}, and one mask is N x 1 x H x "
                "W of floats; choose another --output, or wrap the network to return one class"
            )
        if x.shape[1] == 2:
            x = x[:, 1:] if self.probabilities else x[:, 1:] - x[:, :1]
        if self.probabilities:
            x = torch.logit(x, LEAST_PROBABILITY)
        if tuple(x.shape[2:]) != self.size:
            x = F.interpolate(x, self.size, mode="bilinear")
        return x

    def logits(self, normalised: Tensor) -> Tensor:
        return self.logits_of(_prediction(self.network(normalised), self.output))

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.normalisation(images).to(self._weight().dtype)).float()

    def checked_prediction(self, images: Tensor) -> Tensor:
        """As the network gives it, an image at a time, with a clear error for what cannot be."""
        try:
            results = [self.network(self.normalisation(x).contiguous()) for x in images.split(1)]
        except MfnetError:
            raise
        except Exception as error:
            raise InputError(
                f"the network fails on 1 x 3 x {self.size[0]} x {self.size[1]} input "
                f"({first_line(error)}); is --size one that it takes?"
            ) from error
        prediction = torch.cat([_prediction(result, self.output) for result in results])
        if not prediction.isfinite().all():
            raise InputError("the network gives NaN or infinity in FP32; are its weights loaded?")
        low, high = prediction.min(), prediction.max()
        if self.probabilities and (low < -1e-4 or high > 1 + 1e-4):
            raise InputError(
                f"the prediction runs from {low:.3g} to {high:.3g}, so it is not a probability; "
                "drop --probabilities"
            )
        return prediction

    @torch.inference_mode()
    def mask(self, rgb: Pixels) -> Pixels:
        """HxWx3 RGB to the HxW map of probability x 255, by the steps of MFNet's authors. Every
        engine is judged by this, so it shares no code with the runtime."""
        pixels = torch.from_numpy(resize_like_authors(rgb, self.size)[None].copy())
        logits = self(pixels.to(self._weight().device))
        logits = F.interpolate(logits, size=rgb.shape[:2], mode="bilinear", align_corners=False)
        return np.asarray((logits[0, 0].sigmoid() * 255).round().byte().cpu())
