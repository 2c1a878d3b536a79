"""Exact rewrites: each leaves the logits unchanged but for rounding, and removes work.

A rule looks at one node and either rewrites it and returns True, or leaves it.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn

from mfnet.export.graph import convs
from mfnet.export.graph.convs import is_dense, is_depthwise, is_pointwise, weights
from mfnet.export.graph.layers import Add, Concat, Conv, Resize, Scale, Slice, is_channelwise
from mfnet.export.graph.nodes import Graph, Node, Users
from mfnet.export.graph.operators import Operator

Rule = Callable[[Node, Users], bool]


def fold_batch_norm(node: Node, users: Users) -> bool:
    if not (is_depthwise(node.layer) and convs.geometry(node.layer) == convs.POINTWISE):
        return False
    source = node.inputs[0]
    if not isinstance(source.layer, Conv) or len(users[source]) > 1:
        return False
    factors, offsets = weights(node.layer)
    kernel, bias = weights(convs.scale_outputs(source.layer, factors.flatten()))
    node.become(convs.like(source.layer, kernel, bias + offsets), source.inputs)
    node.name = source.name
    return True


def fold_input_scale(node: Node, users: Users) -> bool:
    if not is_dense(node.layer) or not isinstance(scale := node.inputs[0].layer, Scale):
        return False
    node.become(convs.scale_inputs(node.layer, scale.factors.flatten()), node.inputs[0].inputs)
    return True


def merge_parallel_convs(node: Node, users: Users) -> bool:
    """The sum of same-padded convs of one input (3x3, 3x1 and 1x3) is one conv."""
    if not isinstance(node.layer, Add) or node.inputs[0].inputs != node.inputs[1].inputs:
        return False
    large, small = (source.layer for source in node.inputs)
    for conv, source in zip((large, small), node.inputs, strict=True):
        if not (isinstance(conv, nn.Conv2d) and is_dense(conv) and len(users[source]) == 1):
            return False
        centred = tuple(side // 2 for side in conv.kernel_size)
        if (conv.padding, conv.stride, conv.dilation) != (centred, (1, 1), (1, 1)):
            return False
    (kernel, bias), (other, other_bias) = weights(large), weights(small)
    tall, wide = ((kernel.shape[axis] - other.shape[axis]) // 2 for axis in (2, 3))
    if min(tall, wide) < 0:
        return False
    merged = convs.like(large, kernel + F.pad(other, (wide, wide, tall, tall)), bias + other_bias)
    node.name = node.inputs[0].name
    node.become(merged, node.inputs[0].inputs)
    return True


def fold_doubled_input(node: Node, users: Users) -> bool:
    if not is_dense(node.layer) or not isinstance(node.inputs[0].layer, Concat):
        return False
    parts = node.inputs[0].inputs
    if len(set(parts)) > 1:
        return False
    kernel, bias = weights(node.layer)
    node.become(
        convs.like(node.layer, kernel.unflatten(1, (len(parts), -1)).sum(1), bias), parts[:1]
    )
    return True


def share_pooling(node: Node, users: Users) -> bool:
    """A pool that has already been computed is not computed again."""
    for index, source in enumerate(node.inputs):
        if isinstance(source.layer, nn.MaxPool2d):
            first = next(n for n in users[source.inputs[0]] if repr(n.layer) == repr(source.layer))
            if first is not source:
                node.inputs[index] = first
                return True
    return False


def split_weights(node: Node, users: Users) -> bool:
    """Where a tensor is only ever used in slices, compute each slice on its own."""
    if not isinstance(node.layer, Slice):
        return False
    source, span = node.inputs[0], slice(node.layer.start, node.layer.stop)
    if not all(isinstance(user.layer, Slice) for user in users[source]):
        return False
    if is_dense(source.layer):
        node.become(convs.select_outputs(source.layer, span), source.inputs)
        return True
    if is_depthwise(source.layer):
        layer: nn.Module = convs.select_outputs(source.layer, span)
    elif is_channelwise(source.layer):
        layer = source.layer
    else:
        return False
    part = source.inputs[0].then(f"from{span.start}", node.layer)
    part.shape = (node.channels, *part.shape[1:])
    node.become(layer, [part])
    return True


def merge_chained_convs(node: Node, users: Users) -> bool:
    """A 1x1 conv of a conv is one conv; taken where that is no more arithmetic."""
    if not is_pointwise(node.layer):
        return False
    source = node.inputs[0]
    if not is_dense(source.layer) or len(users[source]) > 1:
        return False
    (outer, bias), (inner, inner_bias) = weights(node.layer), weights(source.layer)
    if len(outer) * inner[0].numel() > outer.numel() + inner.numel():
        return False
    outer = outer.flatten(1)
    kernel = torch.tensordot(outer, inner, 1)
    node.become(convs.like(source.layer, kernel, bias + outer @ inner_bias), source.inputs)
    return True


def _is_enlarged(node: Node, users: Users) -> bool:
    resized = isinstance(node.layer, Resize) and node.inputs[0].pixels < node.pixels
    return resized and len(users[node]) == 1


def convolve_before_enlarging(node: Node, users: Users) -> bool:
    """A 1x1 conv commutes with a resize, so it is done where there are fewer pixels."""
    if not is_pointwise(node.layer) or not _is_enlarged(source := node.inputs[0], users):
        return False
    if node.channels > source.channels:  # there would be more to enlarge
        return False
    shape = (node.channels, *source.inputs[0].shape[1:])
    small = Node(f"{node.name}.small", node.layer, source.inputs, shape)
    node.become(source.layer, [small])
    return True


def split_over_parts(node: Node, users: Users, is_apart: Callable[[Node], bool]) -> bool:
    """A conv of a concatenation is a sum of convs: one for each part that `is_apart`, and one
    for all the others."""
    source = node.inputs[0]
    if not isinstance(source.layer, Concat) or len(users[source]) > 1:
        return False
    kernel, bias = weights(node.layer)
    widths = [part.channels for part in source.inputs]
    pieces = list(zip(source.inputs, kernel.split(widths, 1), strict=True))
    terms = [(part, piece) for part, piece in pieces if is_apart(part)]
    if not terms:
        return False
    if rest := [(part, piece) for part, piece in pieces if not is_apart(part)]:
        joined = torch.cat([piece for _, piece in rest], 1)
        shape = (joined.shape[1], *source.shape[1:])
        others = Node(source.name, Concat(), [part for part, _ in rest], shape)
        terms.append((others if len(rest) > 1 else rest[0][0], joined))
    total, *more = (
        Node(f"{node.name}.{n}", convs.like(node.layer, piece, bias * (n == 0)), [part], node.shape)
        for n, (part, piece) in enumerate(terms)
    )
    for term in more:
        total = Node(f"{term.name}.sum", Add(), [term, total], node.shape)
    node.become(total.layer, total.inputs)
    return True


def split_conv_of_enlarged_parts(node: Node, users: Users) -> bool:
    """So that `convolve_before_enlarging` reaches them, as in SegFormer's and DeepLab's heads."""
    return is_pointwise(node.layer) and split_over_parts(
        node, users, lambda part: _is_enlarged(part, users) and part.channels >= node.channels
    )


def cancel_sigmoid(node: Node, users: Users) -> bool:
    """The logit of a network's last sigmoid is what went into it, which FP16 holds far better."""
    if not (isinstance(node.layer, Operator) and node.layer.op == "logit"):
        return False
    args, _ = node.layer.arguments
    if not isinstance(node.inputs[0].layer, nn.Sigmoid) or len(args) < 2:
        return False
    limit = math.log(1 / args[1] - 1)
    node.become(nn.Hardtanh(-limit, limit), node.inputs[0].inputs)
    return True


RULES: tuple[Rule, ...] = (
    fold_batch_norm,
    fold_input_scale,
    merge_parallel_convs,
    fold_doubled_input,
    share_pooling,
    split_weights,
    merge_chained_convs,
    convolve_before_enlarging,
    split_conv_of_enlarged_parts,
    cancel_sigmoid,
)


def rewrite(graph: Graph, rules: Sequence[Rule] = RULES) -> Graph:
    """A copy of `graph` with the rules applied until none matches."""
    graph, changed = graph.copy(), True
    while changed:
        changed, users = False, graph.users()
        for node in graph.nodes():
            alive = node in users or node is graph.output
            if alive and any(rule(node, users) for rule in rules):
                changed, users = True, graph.users()
    return graph.measure()
