"""Rewrites that suit one target's kernels, applied last."""

import torch
import torch.nn.functional as F
from torch import nn

from mfnet.bundle import Precision
from mfnet.export.backend_configs import BackendConfig
from mfnet.export.graph import convs
from mfnet.export.graph.convs import is_dense, is_pointwise, weights
from mfnet.export.graph.layers import (
    ChannelNorm,
    Conv,
    FramedBytes,
    FromBytes,
    InverseDeviation,
    Mul,
    Products,
    Resize,
)
from mfnet.export.graph.nodes import Graph, Node, Users
from mfnet.export.passes.padding import pad_channels
from mfnet.export.passes.rewrites import RULES, rewrite


def norm_without_transposes(node: Node, users: Users) -> bool:
    """The 1x1 convs after a LayerNorm do its centring and its affine step; a division is left."""
    norm = node.layer
    if not isinstance(norm, ChannelNorm) or not all(is_pointwise(u.layer) for u in users[node]):
        return False
    for user in users[node]:
        kernel, bias = weights(user.layer)
        scaled = kernel.flatten(1) * norm.weight
        centred = scaled - scaled.mean(1, keepdim=True)
        user.layer = convs.from_matrix(centred, bias + kernel.flatten(1) @ norm.bias)
    source = node.inputs[0]
    node.become(
        Mul(), [source, Node(f"{node.name}.deviation", InverseDeviation(norm.eps), [source])]
    )
    node.name += ".divided"
    return True


def resize_by_products(node: Node, users: Users) -> bool:
    """OpenVINO resizes across channels at a time, so one channel is quicker as two products."""
    if not isinstance(resize := node.layer, Resize) or resize.mode != "bilinear" or users[node]:
        return False
    rows, columns = (
        F.interpolate(torch.eye(old)[None], new, mode="linear", align_corners=resize.corners)[0]
        for old, new in zip(node.inputs[0].shape[1:], resize.size, strict=True)
    )
    node.layer = Products(rows.T, columns)
    return True


def _keep_pixels_whole(graph: Graph, *, as_bytes: bool) -> None:
    """Less a fractional mean, pixels fit neither BF16 nor 256 levels, and masks feel every level.

    So the first conv gets whole numbers, and its bias the difference. Only the colour of its
    padding changes, by under half a level.
    """
    source = graph.source
    stem, *others = graph.users()[source]
    conv, old = stem.layer, source.layer
    if others or not (isinstance(conv, nn.Conv2d) and is_dense(conv)):
        return
    assert isinstance(old, FromBytes)
    whole = old.mean.round()
    source.layer = FramedBytes(whole, *map(int, conv.padding)) if as_bytes else FromBytes(whole)
    (kernel, bias), change = weights(conv), old.mean - (0 if as_bytes else whole)
    stem.layer = conv = convs.like(conv, kernel, bias - (kernel * change).sum((1, 2, 3)))
    if as_bytes:
        conv.padding = (0, 0)


def with_run_time_weights(graph: Graph, config: BackendConfig, precision: Precision) -> Graph:
    """Kernels rounded now as a BF16 engine would round them, so that the effect can be seen."""
    graph = graph.copy()
    for node in graph.nodes() if config.rounds_to_bf16(precision) else ():
        if isinstance(node.layer, Conv):
            kernel, bias = weights(node.layer)
            node.layer = convs.like(node.layer, kernel.bfloat16(), bias)
    return graph


def lower(graph: Graph, config: BackendConfig, precision: Precision) -> Graph:
    rules = (norm_without_transposes, resize_by_products) if config.channels_last else ()
    graph = rewrite(graph, (*RULES, *rules))
    if config.rounds_to_bf16(precision):
        _keep_pixels_whole(graph, as_bytes=precision == "int8")
    return pad_channels(graph, config.multiple[precision])
