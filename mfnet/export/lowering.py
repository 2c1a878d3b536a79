"""Exact rewrites that suit one target's kernels, applied last."""

import torch
import torch.nn.functional as F

from mfnet.export import convs
from mfnet.export.channels import pad_channels
from mfnet.export.convs import is_pointwise, weights
from mfnet.export.graph import Graph, Node, Users
from mfnet.export.layers import InverseSpread, Mul, Products, Resize
from mfnet.export.profiles import Profile
from mfnet.export.rewrites import RULES, rewrite
from mfnet.models.transformer import ChannelNorm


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
    node.become(Mul(), [source, Node(f"{node.name}.spread", InverseSpread(norm.eps), [source])])
    node.name += ".divided"
    return True


def resize_by_products(node: Node, users: Users) -> bool:
    """OpenVINO resizes across channels at a time, so one channel is quicker as two products."""
    if not isinstance(resize := node.layer, Resize) or users[node]:
        return False
    rows, columns = (
        F.interpolate(torch.eye(old)[None], new, mode="linear", align_corners=resize.corners)[0]
        for old, new in zip(node.inputs[0].shape[1:], resize.size, strict=True)
    )
    node.layer = Products(rows.T, columns)
    return True


def lower(graph: Graph, profile: Profile, precision: str) -> Graph:
    rules = (norm_without_transposes, resize_by_products) if profile.channels_last else ()
    return pad_channels(rewrite(graph, (*RULES, *rules)), profile.multiple[precision])
