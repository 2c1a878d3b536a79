"""From a floating-point graph to INT8 ones."""

from functools import cached_property

import torch
from torch import Tensor

from mfnet.export.backend_configs import BackendConfig
from mfnet.export.graph.layers import Conv, FromBytes
from mfnet.export.graph.nodes import Graph, Node
from mfnet.export.quantise import placement
from mfnet.export.quantise.calibration import calibrate, channel_peaks
from mfnet.export.quantise.equalisation import equalise
from mfnet.export.quantise.fallback import FloatFallback
from mfnet.export.quantise.qdq import Quantise
from mfnet.export.quantise.weight_rounding import round_conv


class Quantiser:
    """Calibrates `graph` once; `build` then gives INT8 graphs with any layers left in float."""

    def __init__(self, graph: Graph, samples: Tensor, config: BackendConfig) -> None:
        self._graph = graph = graph.copy()
        self._samples, self._config = samples, config
        self._layers = [node for node in graph.nodes() if placement.is_eligible(node, config)]
        convs = [node for node in self._layers if isinstance(node.layer, Conv)]

        some = samples[: max(32, len(samples) // 2)]
        equalise(graph, convs, channel_peaks(graph, some, placement.rounded_tensors(graph, convs)))
        placement.separate_operands(graph)
        self._groups = placement.scale_groups(graph, self._layers)
        found = calibrate(graph, samples, {n for group in self._groups for n in group}, convs)
        self._reach = found.reach
        self._rounded = {
            node: round_conv(
                node.layer, found.means[node], found.patches.pop(node, None), config.weight_limit
            )
            for node in convs
            if isinstance(node.layer, Conv)
        }

    def _rounding(self, group: list[Node]) -> Quantise:
        first = group[0].layer
        if isinstance(first, FromBytes):  # from black to white, seen or not
            low, high = first.reach
        else:
            low, high = torch.stack([self._reach[node] for node in group]).amax(0).tolist()
        if isinstance(first, placement.Operand) and first.second:
            return Quantise(-low, high, unsigned=False, limit=self._config.weight_limit)
        return Quantise(-low, high, unsigned=self._config.unsigned)

    @cached_property
    def _fallback(self) -> FloatFallback:
        scales = {n: float(self._rounding(group).scale) for group in self._groups for n in group}
        return FloatFallback(
            self._graph, self._samples, self._layers, self._groups, scales, self._config.costs
        )

    def build(self, fallback: float | None = None, trade_off: float = 0.0) -> Graph:
        """`fallback`: the least share of the rounding noise to remove by leaving layers in float.
        With None, every layer that can be is INT8. `trade_off` is slimming's, if there was any."""
        in_float: set[Node] = set()
        if fallback is not None and self._layers:
            in_float = self._fallback.layers(fallback, trade_off)
        int8 = [node for node in self._layers if node not in in_float]
        graph = self._graph.copy()
        twins = graph.by_name()
        for node in int8:
            twins[node.name].layer = self._rounded.get(node, node.layer)
        for group in placement.scale_groups(self._graph, int8):
            rounding = self._rounding(group)
            for node in group:
                if self._config.repeat_after_moves or not isinstance(node.layer, placement.MOVES):
                    twin = twins[node.name]
                    twin.become(rounding, [Node(twin.name, twin.layer, twin.inputs)])
                    twin.name += ".int8"
        return graph.measure()
