"""Networks that come as a user's own code: a factory by name, or a `torch.export` program."""

import pkgutil
import re
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from mfnet.errors import CheckpointError, first_line
from mfnet.media.images import Size

_FACTORY = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[\w.]+)")


def is_factory(name: str) -> bool:
    return bool(_FACTORY.fullmatch(name)) and not Path(name).exists()


def network_from_factory(name: str) -> nn.Module:
    """`name` is package.module:factory, found from the working folder too, or file.py:factory."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        factory = pkgutil.resolve_name(f"{module}:{attribute}")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that a later benchmark gets the same network
            network = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise CheckpointError(
            f"cannot make {name}: {type(error).__name__}: {first_line(error)}; it must be a "
            "function or class that gives an nn.Module when called with no arguments"
        ) from error
    if not isinstance(network, nn.Module):
        raise CheckpointError(f"{name} gave a {type(network).__name__}, not an nn.Module")
    return network


class Program(nn.Module):
    """A .pt2 file. `size` is that of its example input, and `fixed_size` whether it must be."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not zipfile.is_zipfile(path):
            raise CheckpointError(f"{path} is missing, or is no file from torch.export.save")
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.export.load(path)
        except Exception as error:
            raise CheckpointError(
                f"{path} is not a program that this PyTorch's torch.export.load reads "
                f"({first_line(error)[:80]}); save it again with torch.export.save"
            ) from error
        inputs = program.graph_signature.user_inputs
        examples = [n.meta["val"] for n in program.graph.nodes if n.name in inputs]
        if len(inputs) != 1 or examples[0].ndim != 4:
            raise CheckpointError(f"{path} must take one input, of N x 3 x H x W")
        batch, _, *sides = examples[0].shape
        if isinstance(batch, int) and batch > 1:
            raise CheckpointError(
                f"{path} takes only batches of {batch}; export it with a batch of 1, or with "
                "dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)"
            )
        if any(map(_is_training, program.graph.nodes)):
            raise CheckpointError(f"{path} was exported in training mode; call eval() first")
        height, width = (side if isinstance(side, int) else side.node.hint for side in sides)
        self.size: Size | None = (height, width) if height and width else None
        self.fixed_size = all(isinstance(side, int) for side in sides)
        # Unguarded, so that one traced with a batch of 1 takes larger ones if its code allows.
        module: Any = program.module(check_guards=False)
        module.validate_inputs = False
        self.program = module

    def train(self, mode: bool = True) -> Self:
        return self  # a program has the mode that it was exported in

    def forward(self, images: Tensor) -> Any:
        return self.program(images)


def _is_training(node: torch.fx.Node) -> bool:
    if node.target is torch.ops.aten.batch_norm.default:
        return bool(node.args[5]) and node.args[3] is not None
    return node.target is torch.ops.aten.dropout.default and bool(node.args[2] and node.args[1])
