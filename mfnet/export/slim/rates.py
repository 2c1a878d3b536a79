"""Timing the target itself, to learn what arithmetic costs there beside memory traffic."""

import dataclasses
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from mfnet.export.backend_configs import Costs
from mfnet.export.builder import BundleBuilder
from mfnet.export.graph import convs
from mfnet.export.graph.layers import FromBytes, Resize
from mfnet.export.graph.nodes import Graph, Node, macs
from mfnet.export.quantise.quantiser import Quantiser
from mfnet.media.images import Size
from mfnet.progress import log

# The widths and kernel size of three test networks: all but empty, all arithmetic, all traffic.
_TRIALS = (((16,), 1), ((16, 192, 192, 192, 192, 16), 3), ((16, *(256, 16) * 10), 1))


def _trial(widths: tuple[int, ...], kernel: int, size: Size) -> Graph:
    node = Node("images", FromBytes(torch.full((3,), 128.0)))
    layers = [nn.Conv2d(3, widths[0], 4, 4)]
    layers += [nn.Conv2d(a, b, kernel, padding=kernel // 2) for a, b in pairwise(widths)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
        node = Node("conv", convs.like(layer, layer.weight.detach()), [node]).then(
            "relu", nn.ReLU()
        )
    node = node.then("logits", convs.from_matrix(torch.ones(1, widths[-1]) / 1000))
    return Graph(node.then("resized", Resize(size, "bilinear", False)), size).measure()


def measured_costs(builder: BundleBuilder, images: torch.Tensor) -> Costs:
    log.info("timing %s on this machine", builder.manifest.target)
    precision, work, seconds = builder.manifest.precision, [], []
    for widths, kernel in _TRIALS:
        graph = _trial(widths, kernel, builder.manifest.size)
        dense = [node for node in graph.nodes() if convs.is_dense(node.layer)]
        work.append([1, sum(map(macs, dense)), sum(node.elements for node in dense)])
        with builder.scratch(precision) as trial:
            trial.build(
                Quantiser(graph, images[:1], builder.config).build()
                if precision == "int8"
                else graph
            )
            seconds.append(trial.seconds())
    _, mac, element = np.linalg.solve(work, seconds).clip(min=1e-18)
    costs = builder.config.costs
    # In octaves and within bounds, so that a noisy machine gives the same model each time.
    octaves = np.clip(np.round(np.log2(element / mac / (costs.element / costs.mac))), -1, 2)
    return dataclasses.replace(costs, element=costs.element * 2.0 ** float(octaves))
