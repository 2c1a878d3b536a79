"""The two sides of distillation: a graph that gives answers, and one whose convs learn them."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mfnet.export.graph import convs
from mfnet.export.graph.layers import Conv
from mfnet.export.graph.nodes import Graph, Node, apply
from mfnet.export.statistics import some_pixels, watch
from mfnet.models.eager import fast_autocast, has_bf16

_PIXELS = 256  # of each tensor of each image, for its channels' means and deviations


def _on_device(graph: Graph, device: torch.device) -> Graph:
    graph = graph.copy()
    for node in graph.nodes() if device.type != "cpu" else ():
        node.layer = copy.deepcopy(node.layer).to(device)
    return graph


def _rows(graph: Graph, images: Tensor) -> Iterator[tuple[str, Conv, Tensor, Tensor]]:
    """Each conv's name and layer, and some pixels of what it reads and gives."""
    read: dict[Node, list[Tensor]] = defaultdict(list)
    given: dict[Node, list[Tensor]] = defaultdict(list)

    def see(node: Node, inputs: list[Tensor], output: Tensor) -> None:
        if isinstance(node.layer, Conv):
            read[node].append(some_pixels(inputs[0], _PIXELS).float())
            given[node].append(some_pixels(output, _PIXELS).float())

    watch(graph, images, "measuring layers", see)
    for node in read:
        assert isinstance(node.layer, Conv)
        yield node.name, node.layer, torch.cat(read[node]), torch.cat(given[node])


def _means(conv: Conv, read: Tensor) -> Tensor:
    """Of what each weight multiplies. Each output of a transposed conv meets only some taps."""
    phases = math.prod(conv.stride) if isinstance(conv, nn.ConvTranspose2d) else 1
    return convs.by_weight(conv, read.mean(0)) / phases


@torch.no_grad()
def _lost_to_bf16(kernel: Tensor, bias: Tensor, means: Tensor) -> Tensor:
    """What rounding the weights takes from each output channel. It is the same at every pixel, so
    it can move a mask as much as slimming does, and a student would learn to make up for it."""
    if not has_bf16(kernel.device):
        return kernel.new_zeros(1, 1, 1)
    lost = ((kernel - kernel.bfloat16()).sum((2, 3)) * means).sum(1) + bias - bias.bfloat16()
    return lost[:, None, None]


class Teacher:
    """Gives `graph`'s logits, quickly. `images` show it the sizes of its tensors."""

    def __init__(self, graph: Graph, images: Tensor, device: torch.device) -> None:
        self._graph = _on_device(graph, device)
        self._lost = {
            name: _lost_to_bf16(*(x.to(device) for x in (*convs.weights(conv), _means(conv, read))))
            for name, conv, read, _ in _rows(graph, images)
        }

    def _step(self, node: Node, inputs: list[Tensor]) -> Tensor:
        output = apply(node, inputs)
        return output + self._lost[node.name] if node.name in self._lost else output

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        with fast_autocast(images.device):
            return self._graph(images, self._step).float()


def _deviations(rows: Tensor) -> Tensor:
    own = rows.std(0, correction=0)
    return own + 0.1 * own.mean() + 1e-12  # so that a dead channel is not blown up


class _Change(nn.Module):
    """A change to a conv, learnt as if what the conv reads and gives were batch-normalised.

    Folded weights differ in size by orders of magnitude, and their inputs have large means. In
    these units a step of one size suits every weight, and does not move the output's mean.
    """

    unit: Tensor
    spread: Tensor
    means: Tensor

    def __init__(self, conv: Conv, read: Tensor, given: Tensor) -> None:
        super().__init__()
        kernel, bias = convs.weights(conv)
        spread = _deviations(given)
        unit = spread[:, None] / convs.by_weight(conv, _deviations(read))
        self.register_buffer("spread", spread)
        self.register_buffer("unit", unit[:, :, None, None] / math.sqrt(kernel[0].numel()))
        self.register_buffer("means", _means(conv, read))
        self.kernel = nn.Parameter(torch.zeros(kernel.shape))
        self.bias = nn.Parameter(torch.zeros_like(bias))

    def forward(self, conv: Conv) -> tuple[Tensor, Tensor]:
        (kernel, bias), change = convs.weights(conv), self.kernel * self.unit
        shift = self.bias * self.spread - (change.sum((2, 3)) * self.means).sum(1)
        return kernel + change, bias + shift


class Student(nn.Module):
    """Gives `graph`'s logits at first. `images` show it the sizes of its tensors."""

    def __init__(self, graph: Graph, images: Tensor, device: torch.device) -> None:
        super().__init__()
        self._graph, self._moved = graph, _on_device(graph, device)
        self._changes = {
            name: _Change(conv, read, given) for name, conv, read, given in _rows(graph, images)
        }
        self.changes = nn.ModuleList(self._changes.values()).to(device)

    def _step(self, node: Node, inputs: list[Tensor]) -> Tensor:
        if node.name not in self._changes:
            return apply(node, inputs)
        change = self._changes[node.name]
        kernel, bias = change(node.layer)
        stored = kernel.transpose(0, int(isinstance(node.layer, nn.ConvTranspose2d)))
        output: Tensor = functional_call(node.layer, {"weight": stored, "bias": bias}, inputs[0])
        return output + _lost_to_bf16(kernel, bias, change.means)

    def forward(self, images: Tensor) -> Tensor:
        with fast_autocast(images.device):
            return self._moved(images, self._step).float()

    @torch.no_grad()
    def graph(self) -> Graph:
        """What it has become, on the CPU."""
        graph, moved = self._graph.copy(), self._moved.by_name()
        for node in graph.nodes():
            if node.name in self._changes:
                kernel, bias = self._changes[node.name](moved[node.name].layer)
                node.layer = convs.like(node.layer, kernel.cpu(), bias.cpu())
        return graph
