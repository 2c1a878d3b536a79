"""Keeping a transformer's tokens as images, for a backend that stores images channels last.

There the two are the same bytes, so every transpose between them is wasted. These rules name such
transposes, move the work on tokens across them, and cancel the pairs that then meet.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mfnet.export.graph.layers import Add
from mfnet.export.graph.nodes import Node, Users, apply
from mfnet.export.graph.operators import BatchSize, ImageToTokens, Operator, TokensToImage
from mfnet.export.graph.patterns import as_channel_norm

_LAYOUT_OPERATORS = ("reshape", "transpose", "permute")


def _is_layout(node: Node) -> bool:
    if not isinstance(node.layer, Operator) or node.layer.op not in _LAYOUT_OPERATORS:
        return False
    return all(isinstance(size.layer, BatchSize) for size in node.inputs[1:])


def _rearranged(node: Node, numbers: Tensor) -> Tensor:
    """What the layout operators that end at `node` make of `numbers`."""
    if not _is_layout(node):
        return numbers
    sizes: list[Any] = [1] * (len(node.inputs) - 1)
    return apply(node, [_rearranged(node.inputs[0], numbers), *sizes])


def name_transposes(node: Node, users: Users) -> bool:
    source = node
    while _is_layout(source):
        source = source.inputs[0]
    if source is node or min(len(source.shape), len(node.shape)) < 2:
        return False
    options: list[nn.Module] = []
    if source.is_image and node.shape[-1] == source.channels:
        options.append(ImageToTokens(node.shape, (-1, *node.shape)))
    if node.is_image and source.shape[-1] == node.channels:
        options.append(TokensToImage(node.shape))
    numbers = torch.arange(source.elements).view(1, *source.shape)
    for layer in options:
        if torch.equal(layer(numbers), _rearranged(node, numbers)):
            node.become(layer, [source])
            return True
    return False


def _on_images(operator: Operator, inputs: list[Node]) -> nn.Module | None:
    _, kwargs = operator.arguments
    if operator.op == "add" and len(inputs) == 2 and not kwargs:
        return Add()
    if operator.op == "gelu":
        return nn.GELU(**kwargs)
    if operator.op == "relu":
        return nn.ReLU()
    return as_channel_norm(operator, inputs[0].channels)


def work_on_images(node: Node, users: Users) -> bool:
    if not isinstance(node.layer, Operator) or not node.inputs:
        return False
    if not all(isinstance(x.layer, ImageToTokens) and x.shape == node.shape for x in node.inputs):
        return False
    images = [tokens.inputs[0] for tokens in node.inputs]
    if images[0].shape != images[-1].shape or not (layer := _on_images(node.layer, images)):
        return False
    node.become(node.inputs[0].layer, [Node(f"{node.name}.image", layer, images, images[0].shape)])
    return True


def cancel_transposes(node: Node, users: Users) -> bool:
    for index, source in enumerate(node.inputs):
        if isinstance(source.layer, TokensToImage):
            tokens = source.inputs[0]
            if isinstance(tokens.layer, ImageToTokens) and tokens.inputs[0].shape == source.shape:
                node.inputs[index] = tokens.inputs[0]
                return True
    return False


RULES = (name_transposes, work_on_images, cancel_transposes)
