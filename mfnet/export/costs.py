"""What a graph costs, by arithmetic and memory traffic."""

from mfnet.export.backend_configs import Costs
from mfnet.export.graph.layers import ACTIVATIONS, ChannelNorm
from mfnet.export.graph.nodes import Graph, macs
from mfnet.export.graph.operators import ImageToTokens, TokensToImage


def seconds(graph: Graph, costs: Costs) -> float:
    """For one image. Activations fuse with the layer before them; a norm takes three passes."""
    free = (*ACTIVATIONS, TokensToImage, ImageToTokens)
    nodes = [node for node in graph.nodes() if not isinstance(node.layer, free)]
    nodes += 2 * [node for node in nodes if isinstance(node.layer, ChannelNorm)]
    moved = sum(n.elements for node in nodes for n in (node, *node.inputs)) / 2
    return sum(map(macs, nodes)) * costs.mac + moved * costs.element + len(nodes) * costs.layer
