"""The fastest floating-point graph whose measured drift is within an aim."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mfnet.export.backend_configs import Costs
from mfnet.export.costs import seconds
from mfnet.export.graph.layers import Offset
from mfnet.export.graph.nodes import Graph
from mfnet.export.slim.bias_correction import LogitCorrection
from mfnet.export.slim.narrowing import Narrowing
from mfnet.export.slim.surrogates import Surrogate, Surrogates
from mfnet.media.images import resize_like_authors
from mfnet.parity.measures import drift
from mfnet.parity.reference import EagerReference
from mfnet.progress import log, progress
from mfnet.runtime.prediction import Prediction

_MOST_TRIALS = 6  # each takes a pass over the tuning samples
_QUICK_CORRECTION = 48  # samples, to correct the bias of a trial
# Surrogates may cause this share of the aim's drift. It is small because a gate's regression
# travels worse to other kinds of picture than narrowing does.
_SURROGATE_SHARE = 0.35
_DRIFT_PER_ROOT_ERROR = 0.17  # a first guess, corrected by every measurement


@dataclass(frozen=True)
class Slimmed:
    graph: Graph
    drift: float  # on the tuning samples
    changes: dict[str, Any] | None


class Slimmer:
    """Fits layers to `images`, corrects bias on `unfitted`, and measures drift on `tuning`."""

    def __init__(
        self, graph: Graph, images: Tensor, unfitted: Tensor, tuning: EagerReference, costs: Costs
    ) -> None:
        self._images, self._tuning, self._costs = images, tuning, costs
        self._inputs = [resize_like_authors(rgb, graph.size).copy() for rgb in tuning.pictures()]
        self._surrogates = Surrogates(graph, images, costs)
        self.corrected = LogitCorrection(graph, unfitted)
        self._chosen: tuple[Surrogate, ...] = ()
        self._base, self._base_drift = graph, math.inf
        self._narrowing: Narrowing | None = None

    def _drift(self, graph: Graph) -> float:
        drifts = []
        for index, image in enumerate(progress(self._inputs, "measuring drift")):
            reference, logits = self._tuning.mask(index), graph(torch.from_numpy(image[None]))
            height, width = reference.shape
            drifts.append(
                drift(reference, Prediction(logits[0, 0].numpy(), (height, width)).mask())
            )
        return float(np.mean(drifts))

    def _take_surrogates(self, aim: float) -> None:
        error = (aim / _DRIFT_PER_ROOT_ERROR) ** 2
        while True:
            self._chosen = self._surrogates.choose(error)
            self._base = self._surrogates.apply(self._chosen)
            self._base_drift = self._drift(self._base) if self._chosen else 0.0
            log.info(
                "%d surrogates: %.1f GMACs, drift %.4f",
                len(self._chosen),
                self._base.gmacs,
                self._base_drift,
            )
            if self._base_drift <= 1.25 * aim:
                return
            error = 0.8 * sum(s.error for s in self._chosen) * (aim / self._base_drift) ** 2 - 1e-12

    def _trade_off(self, narrowing: Narrowing, error: float) -> float:
        low, high = np.log([1e-6, 10]) - math.log(seconds(self._base, self._costs))
        for _ in range(14):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if narrowing.error(math.exp(middle)) <= error else (low, middle)
            )
        return math.exp(low)

    def within(self, aim: float) -> Slimmed:
        """A later call must have a lower aim."""
        if self._narrowing is None or self._base_drift > 0.85 * aim:
            self._narrowing = None
            self._take_surrogates(_SURROGATE_SHARE * aim)
            self._narrowing = Narrowing(self._base, self._images, self._costs)
        best, room = (self._base, self._base_drift), aim**2 - self._base_drift**2
        # Leave room for dropped branches, whose error is not predicted.
        trade_off = self._trade_off(self._narrowing, 0.45 * room / _DRIFT_PER_ROOT_ERROR**2)
        safe, unsafe = 0.0, math.inf
        for trial in range(_MOST_TRIALS):
            graph = self.corrected(self._narrowing.at(trade_off), _QUICK_CORRECTION)
            found = self._drift(graph)
            log.info("narrowed: %.1f GMACs, drift %.4f (aim %.4f)", graph.gmacs, found, aim)
            if found > aim:
                unsafe = trade_off
            else:
                best, safe = (graph, found), trade_off
            if 0.9 * aim <= found <= aim or unsafe < 1.3 * safe:
                break
            # The error grows about as the trade-off weight does.
            trade_off *= np.clip(0.9 * room / max(found**2 - self._base_drift**2, 1e-12), 0.1, 4)
            if not safe:  # a dropped branch can hold the drift just above the aim for a long way
                trade_off = min(trade_off, unsafe / 3**trial)
            trade_off = trade_off if safe < trade_off < unsafe else math.sqrt(safe * unsafe)
        before, after = self._base.by_name(), best[0].by_name()
        changes = {
            "surrogates": {surrogate.site: surrogate.label for surrogate in self._chosen},
            "low_rank_convs": sum(name.endswith(".narrow") for name in after),
            "narrowed_tensors": sum(
                node.channels < before[name].channels
                for name, node in after.items()
                if name in before
            ),
            "dropped_branches": sum(
                isinstance(node.layer, Offset) and node.layer is not before[name].layer
                for name, node in after.items()
                if name in before
            ),
            "drift_before_rounding": best[1],
        }
        return Slimmed(*best, changes)
