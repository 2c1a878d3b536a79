"""Everything that a killed run needs to go on, kept in one file beside the output."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mfnet.errors import InputError
from mfnet.files import atomic_file, sha256
from mfnet.media.folders import Sample
from mfnet.models.blocks import Network
from mfnet.progress import log
from mfnet.training.recipe import Recipe


def _dataset_digest(samples: Sequence[Sample]) -> str:
    """Of the files' content and order, so the dataset may move."""
    paths = [path for sample in samples for path in (sample.image, sample.mask) if path]
    digests = {path: sha256(path) for path in set(paths)}  # one file may hold every mask
    return hashlib.sha256("".join(digests[path] for path in paths).encode()).hexdigest()


def _fingerprint(model: Network) -> torch.Tensor:
    """A number for each tensor. Seeded weights differ in their last bits between processors, so
    a checksum would stop a run from moving to another machine."""
    tensors = model.state_dict().values()
    return torch.stack([tensor.cpu().double().abs().sum() for tensor in tensors])


class Run:
    """The optimiser and the progress of a run, resumed if its file is there."""

    def __init__(
        self,
        model: Network,
        recipe: Recipe,
        samples: Sequence[Sample],
        teacher: str | None,
        output: Path,
    ) -> None:
        self.model, self.recipe, self.samples = model, recipe, len(samples)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in model.parameters() if p.ndim == 4]},
            {"params": [p for p in model.parameters() if p.ndim != 4], "weight_decay": 0},
        ]
        self.optimiser = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        self.step, self.seconds = 0, 0.0
        self.path = output.with_name(output.name + ".resume")
        settings = [dataclasses.asdict(model.config), dataclasses.asdict(recipe), len(samples)]
        self._origin: dict[str, Any] = {
            "dataset": _dataset_digest(samples),
            "teacher": teacher,
            "identity": json.dumps(settings),
            "start": _fingerprint(model),
        }
        if self.path.exists():
            self._resume()

    @property
    def done(self) -> float:
        epochs = self.step * self.recipe.batch / self.recipe.echoes / self.samples
        by_steps = epochs / (self.recipe.epochs or math.inf)
        return max(by_steps, self.seconds / 60 / (self.recipe.minutes or math.inf))

    def _difference(self, state: dict[str, Any]) -> str | None:
        ours = self._origin
        labels = {
            "identity": "other settings",
            "dataset": "another dataset",
            "teacher": "another --teacher",
        }
        for key, label in labels.items():
            if state[key] != ours[key]:
                return label
        if not torch.allclose(state["start"], ours["start"], rtol=1e-6):
            return "other starting weights (--init or --pretrained)"
        return None

    def _resume(self) -> None:
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:  # the reader raises a different type for each kind of damage
            raise InputError(f"{self.path} is damaged; delete it to start afresh") from error
        if difference := self._difference(state):
            raise InputError(
                f"{self.path} is from a run with {difference}; repeat that run's command, "
                "or delete the file to start afresh"
            )
        self.model.load_state_dict(state["model"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.step, self.seconds = state["step"], state["seconds"]
        log.info("resuming at step %d (%.0f%% done)", self.step, 100 * self.done)

    def save(self) -> None:
        state = self._origin | {"step": self.step, "seconds": self.seconds}
        weights = {"model": self.model.state_dict(), "optimiser": self.optimiser.state_dict()}
        with atomic_file(self.path) as draft:
            torch.save(state | weights, draft)
