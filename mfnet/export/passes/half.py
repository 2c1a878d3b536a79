"""Running a graph in FP16, with FP32 kept where FP16 would overflow or lose too much."""

import copy

import torch
from torch import Tensor, nn

from mfnet.export.graph.nodes import Node, apply
from mfnet.export.graph.operators import MatMul, Opaque, Operator, is_float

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


def layer_in_half(layer: nn.Module) -> nn.Module:
    """An operator's constants stay as they are, and follow its inputs when it runs."""
    return layer if isinstance(layer, Opaque) else copy.deepcopy(layer).half()


def _needs_fp32(node: Node, inputs: list[Tensor]) -> bool:
    layer = node.layer
    if isinstance(layer, Operator):
        square = layer.op == "mul" and len(set(layer.arguments[0])) == 1
        if square or layer.op in _FP32_OPERATORS:
            return True
    elif isinstance(layer, MatMul) or layer.state_dict():
        return False
    return any(x.dtype == torch.float32 for x in inputs if is_float(x))


def apply_in_half(node: Node, inputs: list[Tensor]) -> Tensor:
    """A step for a graph whose layers have been through `layer_in_half`."""
    dtype = torch.float32 if _needs_fp32(node, inputs) else torch.float16
    return apply(node, [x.to(dtype) if is_float(x) and x.dtype != dtype else x for x in inputs])
