"""From a graph to an exported program, and from that to ONNX."""

import logging
import re
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from mfnet.bundle import INPUT, OUTPUT
from mfnet.export.graph.capture import export_program
from mfnet.export.graph.nodes import Graph, apply
from mfnet.export.passes.half import to_half
from mfnet.export.passes.linear_layers import with_linear_layers
from mfnet.media.images import Size
from mfnet.parity.divergence import tensor_name

OPSET = 20


class _AsModule(nn.Module):
    def __init__(self, graph: Graph, half: bool) -> None:
        super().__init__()
        self._graph = with_linear_layers(graph)
        self._step = to_half(self._graph) if half else apply
        self.layers = nn.ModuleDict({tensor_name(n.name): n.layer for n in self._graph.nodes()})

    def forward(self, images: Tensor) -> Tensor:
        return self._graph(images, self._step).float()


def program_from_module(module: nn.Module, size: Size, *, any_batch: bool) -> ExportedProgram:
    return export_program(module, torch.zeros(*size, 3, dtype=torch.uint8), any_batch=any_batch)


def program_from_graph(graph: Graph, *, half: bool) -> ExportedProgram:
    """Bytes in and FP32 logits out. `half` makes what is between FP16."""
    module = _AsModule(graph, half).eval()
    return program_from_module(module, graph.size, any_batch=graph.any_batch)


def _name_by_layer(graph: Any) -> None:
    results = {}
    for node in graph:
        scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
        if layer := re.search(r"layers\.(/[^']+)'", scopes):
            results[layer[1]] = node.outputs[0]
    for name, value in results.items():
        if not value.is_graph_output():
            value.name = name


def write_onnx(program: ExportedProgram, path: Path) -> None:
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
