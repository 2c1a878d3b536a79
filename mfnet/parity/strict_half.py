"""An ONNX model with FP16's rounding made explicit, for checking it on a CPU.

ONNX Runtime's CPU provider computes most FP16 operators in FP32 and keeps the result so, which
hides overflow. Here every FP16 tensor is FP32, and is cast to FP16 and back as soon as it is made.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
# These cannot leave FP16's range, and Q/DQ must stay beside the operators that it fuses with.
_EXACT = {"Relu", "MaxPool", "Concat", "Slice", "Reshape", "Transpose", "DequantizeLinear"}


def with_explicit_rounding(path: Path) -> bytes:
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph = model.graph
    halves = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == _HALF}
    graph.ClearField("value_info")
    constants = [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    for tensor in (*graph.initializer, *constants):
        if tensor.data_type == _HALF:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == _HALF:
                attribute.i = _FLOAT
        for index, name in enumerate(node.output):
            if name in halves and node.op_type not in _EXACT:
                node.output[index] = f"{name}/wide"
                nodes.append(helper.make_node("Cast", [f"{name}/wide"], [f"{name}/half"], to=_HALF))
                nodes.append(helper.make_node("Cast", [f"{name}/half"], [name], to=_FLOAT))
    graph.ClearField("node")
    graph.node.extend(nodes)
    return bytes(model.SerializeToString())
