"""From a graph to an exported program, and from that to ONNX."""

import copy
import logging
import re
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from mfnet.bundle import INPUT, MAX_BATCH, OUTPUT
from mfnet.export.graph import Graph, Node
from mfnet.media.images import Size

OPSET = 20
TRACED_BATCH = 2


def tensor_name(node: Node) -> str:
    """The name of a node's output in the ONNX file."""
    return "/" + node.name.replace(".", "/")


class _AsModule(nn.Module):
    def __init__(self, graph: Graph, half: bool) -> None:
        super().__init__()
        self._graph = graph.copy()
        self.layers = nn.ModuleDict()
        for node in self._graph.nodes():
            node.layer = copy.deepcopy(node.layer).half() if half else node.layer
            self.layers[tensor_name(node)] = node.layer

    def forward(self, images: Tensor) -> Tensor:
        return self._graph(images).float()


def program_from_module(module: nn.Module, size: Size) -> torch.export.ExportedProgram:
    example = torch.zeros(TRACED_BATCH, *size, 3, dtype=torch.uint8)
    shapes = ({0: torch.export.Dim("batch", max=MAX_BATCH)},)
    with torch.no_grad():
        return torch.export.export(module.eval(), (example,), dynamic_shapes=shapes, strict=False)


def program_from_graph(graph: Graph, *, half: bool) -> torch.export.ExportedProgram:
    """Bytes in and FP32 logits out, for any batch. `half` makes everything between FP16."""
    return program_from_module(_AsModule(graph, half), graph.size)


def _name_by_layer(graph: Any) -> None:
    results = {}
    for node in graph:
        scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
        if layer := re.search(r"layers\.(/[^']+)'", scopes):
            results[layer[1]] = node.outputs[0]
    for name, value in results.items():
        if not value.is_graph_output():
            value.name = name


def write_onnx(program: torch.export.ExportedProgram, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        exported = torch.onnx.export(
            program, input_names=[INPUT], output_names=[OUTPUT], opset_version=OPSET, verbose=False
        )
    assert exported is not None
    _name_by_layer(exported.model.graph)
    model = exported.model_proto
    # The exporter's notes hold stack traces, with this machine's paths.
    proto = model.graph
    for part in (proto, *proto.node, *proto.input, *proto.output, *proto.value_info):
        part.ClearField("metadata_props")
    for value in (*proto.input, *proto.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path)
