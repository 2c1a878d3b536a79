"""From an exported program to a graph. What depends on no image is computed here, once."""

import itertools
import math
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from mfnet.export.graph import convs, layers
from mfnet.export.graph.nodes import Node
from mfnet.export.graph.operators import (
    BatchSize,
    ImageToTokens,
    Input,
    MatMul,
    Operator,
    TokensToImage,
)
from mfnet.export.graph.translate import MANY_INPUTS, TRANSLATORS, Arguments

_aten = torch.ops.aten
_COPIES = ("clone", "alias", "detach", "contiguous", "lift_fresh_copy")
# A view needs the strides that its tensor had when it was traced, and ours may differ.
_REPLACED: dict[Any, Any] = {
    _aten.view.default: _aten.reshape.default,
    _aten._unsafe_view.default: _aten.reshape.default,
}
_WITH_WEIGHTS = ("conv2d", "conv_transpose2d", "convolution", "linear")


def _by_name(target: Any, args: Any, kwargs: Any) -> Arguments:
    schema = target._schema.arguments
    given = {parameter.name: value for parameter, value in zip(schema, args, strict=False)}
    return {parameter.name: parameter.default_value for parameter in schema} | given | dict(kwargs)


def _nodes_in(arguments: Any) -> list[Node]:
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return [item for item in found if isinstance(item, Node)]


class _Converter:
    def __init__(self, program: ExportedProgram, source: Node, scope: str) -> None:
        self._program, self._scope = program, scope
        self._values: dict[fx.Node, Any] = {}  # a Node, or a constant
        self._outputs: dict[fx.Node, list[Node]] = {}  # the known ones of an operator with several
        self._tokens: dict[Node, Node] = {}
        self._grids: dict[int, tuple[int, ...]] = {}  # of the convs so far, by their pixels
        self._names: Counter[str] = Counter()
        self._batch_size = Node("batch", BatchSize())
        signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
        placeholders = program.graph.find_nodes(op="placeholder")
        for n, spec in zip(placeholders, signature.input_specs, strict=True):
            if spec.target is None:
                self._values[n], self._batch = source, n.meta["val"].shape[0]
            else:
                self._values[n] = stored[spec.target]

    def _is_batch(self, side: Any) -> bool:
        return str(side) == str(self._batch)  # `==` would add a guard to a symbolic size

    def _side(self, side: Any) -> int:
        """In a batch of one."""
        if isinstance(side, int):
            return side
        return int(side.node.expr.subs(dict.fromkeys(side.node.expr.free_symbols, 1)))

    def _shape(self, value: Any) -> tuple[int, ...]:
        if not isinstance(value, Tensor):
            return ()
        sides = tuple(map(self._side, value.shape))
        return sides[1:] if sides and self._is_batch(value.shape[0]) else (math.prod(sides),)

    def _is_image(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.dtype != torch.float32:
            return False
        return len(self._shape(value)) == 3 and all(isinstance(n, int) for n in value.shape[1:])

    def _name(self, n: fx.Node, op: str) -> str:
        """The module's own name for a conv or Linear, which --find-layer reports."""
        scopes = [path for path, _ in n.meta.get("nn_module_stack", {}).values()]
        path = scopes[-1].removeprefix(self._scope).lstrip(".") if scopes else ""
        name = path if path and op in _WITH_WEIGHTS else f"{path or 'net'}.{op.strip('_')}"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"

    def _operator(self, n: fx.Node, name: str, args: Any, kwargs: Any) -> Node:
        inputs = list(dict.fromkeys(_nodes_in((args, kwargs))))

        def slot(item: Any) -> Any:
            return Input(inputs.index(item)) if isinstance(item, Node) else item

        target: Any = _REPLACED.get(n.target, n.target)
        shape = self._shape(n.meta.get("val"))
        layer = Operator(target, *fx.node.map_aggregate((args, kwargs), slot), shape)
        return Node(name, layer, inputs, shape)

    def _linear(self, n: fx.Node, name: str, x: Node, matrix: Tensor, bias: Any) -> Node | None:
        value = n.meta["val"]
        growing = [side for side in value.shape if not isinstance(side, int)]
        if value.dtype != torch.float32 or isinstance(bias, Node) or len(growing) > 1:
            return None
        tokens = math.prod(map(self._side, value.shape[:-1]))
        # Any grid would do, but with that of the image they came from, transposes can cancel.
        grid = self._grids.get(tokens, (tokens, 1))
        if x not in self._tokens:
            self._tokens[x] = x.then("image", TokensToImage((matrix.shape[1], *grid)))
        conv = Node(name, convs.from_matrix(matrix, bias), [self._tokens[x]])
        layout = tuple(side if isinstance(side, int) else -1 for side in value.shape)
        back = ImageToTokens(self._shape(value), layout)
        return Node(f"{name}.tokens", back, [conv], back.shape)

    def _product(self, n: fx.Node, name: str, a: Any, b: Any) -> Node | None:
        if isinstance(b, Tensor):
            return self._linear(n, name, a, b.T, None) if b.ndim == 2 else None
        shape = self._shape(n.meta["val"])
        if not isinstance(a, Node) or min(map(len, (a.shape, b.shape, shape))) < 2:
            return None
        return Node(name, MatMul(shape, a.shape[-1]), [a, b], shape)

    def _image_layers(self, n: fx.Node, name: str, op: str, a: Arguments) -> list[Node]:
        """The operator's first outputs, as far as they are layers that the passes know."""
        inputs, value = _nodes_in(a), n.meta["val"]
        results = value if isinstance(value, tuple | list) else [value]
        computed = [x for x in n.all_input_nodes if isinstance(self._values[x], Node)]
        if not all(map(self._is_image, [results[0], *(x.meta["val"] for x in computed)])):
            return []
        if op not in MANY_INPUTS and inputs != [next(iter(a.values()))]:
            return []
        shapes = list(map(self._shape, results))
        if op in ("split", "split_with_sizes") and a["dim"] % 4 == 1:
            edges = itertools.pairwise([0, *itertools.accumulate(shape[0] for shape in shapes)])
            return [
                Node(f"{inputs[0].name}.part{index}", layers.Slice(*span), inputs, shapes[index])
                for index, span in enumerate(edges)
            ]
        if op not in TRANSLATORS or (layer := TRANSLATORS[op](a, shapes[0])) is None:
            return []
        if isinstance(layer, nn.Identity):
            return inputs
        if isinstance(layer, layers.Conv):
            self._grids[math.prod(shapes[0][1:])] = shapes[0][1:]
        if isinstance(layer, layers.Mul):  # a gate comes second
            inputs.sort(key=lambda node: -node.elements)
        return [Node(name, layer, inputs, shapes[0])]

    def _call(self, n: fx.Node) -> Any:
        args: Any = fx.node.map_arg(n.args, self._values.__getitem__)
        kwargs: Any = fx.node.map_arg(n.kwargs, self._values.__getitem__)
        target: Any = n.target
        op, value = getattr(target, "overloadpacket", target).__name__, n.meta.get("val")
        if op.startswith(("_assert", "sym_constrain")):
            return None
        if not _nodes_in((args, kwargs)):
            return target(*args, **kwargs)
        if isinstance(value, torch.SymInt) and self._is_batch(value):
            return self._batch_size
        if op in _COPIES:
            return args[0]
        if target is operator.getitem:
            known = self._outputs.get(n.all_input_nodes[0], [])
            if args[1] < len(known):
                return known[args[1]]
        name, node = self._name(n, op), None
        if op == "linear" and isinstance(args[0], Node) and isinstance(args[1], Tensor):
            node = self._linear(n, name, args[0], args[1], _by_name(target, args, kwargs)["bias"])
        elif op in ("matmul", "bmm"):
            node = self._product(n, name, *args)
        elif hasattr(target, "_schema") and value is not None:
            outputs = self._image_layers(n, name, op, _by_name(target, args, kwargs))
            if isinstance(value, Tensor):
                node = next(iter(outputs), None)
            else:
                self._outputs[n] = outputs
        return node or self._operator(n, name, args, kwargs)

    def output(self) -> Any:
        for n in self._program.graph.nodes:
            if n.op == "get_attr":  # a branch of torch.cond
                self._values[n] = getattr(self._program.graph_module, n.target)
            elif n.op == "call_function":
                self._values[n] = self._call(n)
        return self._values[self._program.graph.output_node().args[0][-1]]


@torch.no_grad()
def node_from_program(program: ExportedProgram, source: Node, scope: str) -> Node:
    """The node of the program's one output, given that of its one input. Layers are named by
    their modules' paths, less `scope`."""
    output = _Converter(program, source, scope).output()
    if not isinstance(output, Node):
        raise ValueError("its prediction does not depend on the image")
    return output
