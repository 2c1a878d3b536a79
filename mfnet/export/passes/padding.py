"""Padding channel counts with zeros."""

import torch

from mfnet.export.graph.channels import groups, resize
from mfnet.export.graph.nodes import Graph


def pad_channels(graph: Graph, multiple: int) -> Graph:
    """Exact: round ragged widths, such as Res2Net's 26 and 52, up to what kernels want."""
    graph = graph.copy()
    for group in list(groups(graph)):
        width = group.width
        if width > multiple / 2 and (extra := -width % multiple):
            reading = torch.eye(width, width + extra), torch.zeros(width)
            resize(
                group, torch.arange(width + extra).clamp(max=width), [reading] * len(group.readers)
            )
    return graph.measure()
