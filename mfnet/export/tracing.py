"""From a network to a graph of its prediction alone; side outputs fall away."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from mfnet.errors import InputError, first_line
from mfnet.export import convs, layers
from mfnet.export.graph import Graph, Node
from mfnet.media.images import Size
from mfnet.models.blocks import Network
from mfnet.models.transformer import ChannelNorm, HeadMixing

_FUNCTIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "sigmoid": nn.Sigmoid,
    "hardsigmoid": nn.Hardsigmoid,
}
_REDUCTIONS = {
    ("amax", (2, 3)): layers.GlobalMax,
    ("mean", (2, 3)): layers.GlobalMean,
    ("amax", 1): layers.ChannelMax,
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        own = isinstance(m, ChannelNorm | HeadMixing)
        return own or super().is_leaf_module(m, module_qualified_name)


def _batch_norm(
    mean: Tensor, variance: Tensor, gain: Tensor, bias: Tensor, eps: float
) -> nn.Module:
    """As a depthwise 1x1 conv, which the rewrites fold like any other."""
    factor = gain / (variance + eps).sqrt()
    template = nn.Conv2d(2, 2, 1, groups=2, device="meta")
    return convs.like(template, factor.view(-1, 1, 1, 1), bias - mean * factor)


def _module(module: Any) -> nn.Module | None:
    if isinstance(module, nn.Identity | nn.Dropout):
        return None
    if isinstance(module, layers.Conv):
        return convs.like(module, *convs.weights(module))
    if isinstance(module, HeadMixing):
        return layers.Attention(module.temperature)
    if isinstance(module, nn.BatchNorm2d):
        state: Any = module.running_mean, module.running_var, module.weight, module.bias, module.eps
        return _batch_norm(*state)
    layer: nn.Module = copy.deepcopy(module).requires_grad_(False)
    if hasattr(layer, "inplace"):
        layer.inplace = False  # type: ignore[assignment]
    return layer


def _function(name: str, args: list[Any], kwargs: dict[str, Any]) -> nn.Module | None:
    if name in ("add", "mul") and all(isinstance(arg, Node) for arg in args):
        return layers.Add() if name == "add" else layers.Mul()
    if name == "add":
        return layers.Shift(args[1])
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]()
    if name == "cat":
        return layers.Concat()
    if name == "interpolate" and kwargs["mode"] == "bilinear":
        return layers.Resize(tuple(kwargs["size"]), bool(kwargs["align_corners"]))
    if name == "max_pool2d":
        return nn.MaxPool2d(args[1], kwargs["stride"], kwargs["padding"])
    if name == "batch_norm":
        state = args[1], args[2], kwargs["weight"], kwargs["bias"], kwargs["eps"]
        return _batch_norm(*state)
    if name in ("amax", "mean") and kwargs.get("keepdim"):
        return _REDUCTIONS[name, kwargs["dim"] if "dim" in kwargs else args[1]]()
    return None


class _Builder(fx.Interpreter):
    """Runs the traced network on one image, noting a graph node for each tensor."""

    def __init__(self, module: fx.GraphModule, source: Node) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.source = source
        self.built: dict[fx.Node, Any] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        self.built[n] = self._translate(n, value)
        return value

    def _translate(self, n: fx.Node, value: Any) -> Any:
        args: Any = list(fx.node.map_arg(n.args, self.built.__getitem__))
        kwargs: Any = dict(fx.node.map_arg(n.kwargs, self.built.__getitem__))
        name = getattr(n.target, "__name__", str(n.target))
        if n.op == "placeholder":
            return self.source
        if n.op == "output":
            self.prediction: Node = args[0][0]
            return None
        if name in ("chunk", "split"):
            stops = torch.tensor([part.shape[1] for part in value]).cumsum(0).tolist()
            spans = enumerate(zip([0, *stops], stops, strict=False))
            return [args[0].then(f"part{i}", layers.Slice(*span)) for i, span in spans]
        if n.target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if n.op == "get_attr" or not isinstance(value, Tensor):
            return value
        inputs = [a for a in (args[0] if name == "cat" else args) if isinstance(a, Node)]
        if n.op == "call_module":
            layer = _module(self.fetch_attr(name))
            return args[0] if layer is None else Node(name, layer, inputs)
        target: Any = getattr(Tensor, name) if n.op == "call_method" else n.target
        layer = _function(name, args, kwargs) or layers.Call(target, *args[1:], **kwargs)
        scope = next(reversed(n.meta.get("nn_module_stack", {"": ("net",)}).values()))[0]
        return Node(f"{scope}.{name}", layer, inputs)


@torch.no_grad()
def trace(model: Network, size: Size) -> Graph:
    source = Node("images", layers.FromBytes()).then(
        "scaled", layers.Scale(1 / layers.FromBytes.deviation)
    )
    try:
        builder = _Builder(fx.GraphModule(model, _Tracer().trace(model.eval())), source)
        builder.run(torch.zeros(1, 3, *size))
        return Graph(builder.prediction, size).measure()
    except (RuntimeError, TypeError, KeyError, ValueError) as error:
        raise InputError(
            f"the backbone {model.config.backbone} cannot be exported ({first_line(error)}); "
            "ResNets, Res2Nets, EfficientNets and MobileNets can"
        ) from error
