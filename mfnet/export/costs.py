"""What a graph costs, by arithmetic and memory traffic."""

from mfnet.export.graph import Graph, macs
from mfnet.export.layers import ACTIVATIONS
from mfnet.export.profiles import Costs
from mfnet.models.transformer import ChannelNorm


def seconds(graph: Graph, costs: Costs) -> float:
    """For one image. Activations fuse with the layer before them; a norm takes three passes."""
    nodes = [node for node in graph.nodes() if not isinstance(node.layer, ACTIVATIONS)]
    nodes += 2 * [node for node in nodes if isinstance(node.layer, ChannelNorm)]
    moved = sum(n.channels * n.pixels for node in nodes for n in (node, *node.inputs)) / 2
    return sum(map(macs, nodes)) * costs.mac + moved * costs.element + len(nodes) * costs.layer
