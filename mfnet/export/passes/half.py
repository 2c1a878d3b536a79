"""Running a graph in FP16, with FP32 kept where FP16 would overflow or lose too much."""

import copy

import torch
from torch import Tensor

from mfnet.export.graph.nodes import Graph, Node, Step, apply, walk
from mfnet.export.graph.operators import MatMul, Opaque, Operator, is_float
from mfnet.media.scenes import camouflage_scene

# Norms, softmax, and what hand-written ones are made of. Their results stay in FP32 through any
# layers that follow, as far as the next one with weights.
_FP32_OPERATORS = frozenset(
    {"layer_norm", "native_layer_norm", "group_norm", "native_group_norm", "instance_norm"}
    | {"rms_norm", "linalg_vector_norm", "_native_batch_norm_legit", "cosine_similarity"}
    | {"_native_batch_norm_legit_no_training", "var", "std", "var_mean", "std_mean"}
    | {"softmax", "_softmax", "log_softmax", "_log_softmax", "logsumexp", "logit"}
    | {"sum", "cumsum", "prod", "pow", "square", "exp", "log", "rsqrt", "reciprocal"}
    | {"grid_sampler", "grid_sampler_2d", "affine_grid_generator"}
)
# FP16 ends at 65,504. This leaves room for real pictures to go 16 times as far as the probes do.
_SAFE_PEAK = 4096


@torch.no_grad()
def _near_overflow(graph: Graph) -> set[Node]:
    """The nodes that read or give large values, on a generated scene and a harsh copy of it."""
    scene = torch.from_numpy(camouflage_scene(0, graph.size)[0])[None]
    harsh = (scene > scene.float().mean((1, 2), keepdim=True)).to(torch.uint8) * 255
    large = {
        node
        for image in (scene, harsh)
        for node, x in walk([graph.output], image)
        if is_float(x) and x.numel() and x.nan_to_num(0, 0, 0).abs().max() > _SAFE_PEAK
    }
    return {node for node in graph.nodes() if not large.isdisjoint([node, *node.inputs])}


def _needs_fp32(node: Node, inputs: list[Tensor]) -> bool:
    layer = node.layer
    if isinstance(layer, Operator):
        square = layer.op == "mul" and len(set(layer.arguments[0])) == 1
        if square or layer.op in _FP32_OPERATORS:
            return True
    elif isinstance(layer, MatMul) or layer.state_dict():
        return False
    return any(x.dtype == torch.float32 for x in inputs if is_float(x))


def to_half(graph: Graph) -> Step:
    """Put `graph`'s weights in FP16, in place, and return the step that it must then be run by."""
    wide = _near_overflow(graph)
    for node in graph.nodes():
        # An operator's constants stay as they are, and follow its inputs when it runs.
        if node not in wide and not isinstance(node.layer, Opaque):
            node.layer = copy.deepcopy(node.layer).half()

    def step(node: Node, inputs: list[Tensor]) -> Tensor:
        dtype = torch.float32 if node in wide or _needs_fp32(node, inputs) else torch.float16
        return apply(node, [x.to(dtype) if is_float(x) and x.dtype != dtype else x for x in inputs])

    return step
