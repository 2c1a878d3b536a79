"""The layers that no pass looks inside, or changes the shape of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn


class Opaque(nn.Module):
    """A layer whose result has one fixed `shape` an image; () if it is not a tensor."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape


@dataclass(frozen=True)
class Input:
    """In an operator's arguments, the place of one of its node's inputs."""

    index: int


@dataclass(frozen=True)
class _Constant:
    name: str


class Operator(Opaque):
    """Any call that `torch.export` recorded, replayed with every argument that it had."""

    def __init__(
        self, target: Callable[..., Any], args: Any, kwargs: Any, shape: tuple[int, ...]
    ) -> None:
        super().__init__(shape)
        self.target = target
        self.op = getattr(target, "overloadpacket", target).__name__
        self.arguments: Any = fx.node.map_aggregate((args, kwargs), self._stored)

    def _stored(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        name = f"constant{len(self._buffers)}"
        self.register_buffer(name, argument.detach().contiguous())
        return _Constant(name)

    @property
    def constants(self) -> list[Tensor]:
        return list(self.buffers())

    def forward(self, *inputs: Any) -> Any:
        floats = [x for x in inputs if is_float(x)]

        def value(argument: Any) -> Any:
            if isinstance(argument, Input):
                return inputs[argument.index]
            if isinstance(argument, _Constant):  # in the precision of the inputs
                constant = self.get_buffer(argument.name)
                return constant.to(floats[0].dtype) if floats and is_float(constant) else constant
            if isinstance(argument, torch.device) and floats:  # it was captured on the CPU
                return floats[0].device
            return argument

        args, kwargs = fx.node.map_aggregate(self.arguments, value)
        return self.target(*args, **kwargs)

    def extra_repr(self) -> str:
        return self.op


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class BatchSize(Opaque):
    """The one number in a graph that is not known until it runs."""

    def __init__(self) -> None:
        super().__init__(())

    def forward(self, images: Tensor) -> int:
        return images.shape[0]


class MatMul(Opaque):
    """The product of two computed tensors, as in attention, summed over `depth` terms."""

    def __init__(self, shape: tuple[int, ...], depth: int) -> None:
        super().__init__(shape)
        self.depth = depth

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


class TokensToImage(Opaque):
    """Views ... x C as N x C x H x W, so that a Linear is a 1x1 conv to every pass.

    `passes.linear_layers` undoes that before the ONNX is written.
    """

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = self.shape
        return x.reshape(-1, height, width, channels).permute(0, 3, 1, 2)


class ImageToTokens(Opaque):
    """The way back, to `layout`, in which -1 is the side that grows with the batch."""

    def __init__(self, shape: tuple[int, ...], layout: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.layout = layout

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).reshape(self.layout)
