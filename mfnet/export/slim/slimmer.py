"""The fastest floating-point graph whose measured drift is within an aim."""

import dataclasses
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
from mfnet.export.slim.recovery import Recovery
from mfnet.export.slim.surrogates import Surrogate, Surrogates
from mfnet.export.statistics import batches
from mfnet.media.images import resize_like_authors
from mfnet.parity.measures import drift
from mfnet.parity.reference import EagerReference
from mfnet.progress import log
from mfnet.runtime.prediction import Prediction

_MOST_TRIALS = 6  # each takes a pass over the tuning samples
_CLOSE = 1.5  # trade-off weights within this ratio give times within a few percent
# Surrogates may cause this share of the aim's drift. It is small because a gate's regression
# travels worse to other kinds of picture than narrowing does.
_SURROGATE_SHARE = 0.35
_DRIFT_PER_ROOT_ERROR = 0.17  # a first guess, corrected by every measurement
_FIRST_ERROR = 1.15  # of what that guess allows, since refitting takes some of it back
_FIRST_RECOVERY = 0.3  # of its time shows what recovery can win, and the rest spends that
_LEAST_GAIN = 0.95  # a recovered drift above this share of the old one is not worth spending


@dataclass(frozen=True)
class Slimmed:
    graph: Graph
    drift: float  # on the tuning samples
    changes: dict[str, Any] | None = None
    trade_off: float = 0.0  # the error that it gave for one second an image


class Slimmer:
    """Fits layers to `images`, corrects bias on `unfitted`, and measures drift on `tuning`."""

    def __init__(
        self,
        graph: Graph,
        images: Tensor,
        unfitted: Tensor,
        tuning: EagerReference,
        costs: Costs,
        recovery: Recovery | None = None,
    ) -> None:
        self._recovery = recovery
        self._images, self._tuning, self._costs = images, tuning, costs
        resized = [resize_like_authors(rgb, graph.size) for rgb in tuning.pictures()]
        self._inputs = torch.from_numpy(np.stack(resized))
        self._surrogates = Surrogates(graph, images, costs)
        self.corrected = LogitCorrection(graph, unfitted)
        self._chosen: tuple[Surrogate, ...] = ()
        self._base, self._base_drift = graph, math.inf
        self._narrowing: Narrowing | None = None

    def _drift(self, graph: Graph) -> float:
        found = (
            x for batch in batches(graph, self._inputs, "measuring drift") for x in graph(batch)
        )
        drifts = []
        for index, logits in enumerate(found):
            height, width = (reference := self._tuning.mask(index)).shape
            drifts.append(drift(reference, Prediction(logits[0].numpy(), (height, width)).mask()))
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

    def _narrowed(self, narrowing: Narrowing, trade_off: float, aim: float) -> Slimmed:
        graph = narrowing.at(trade_off)
        found = self._drift(graph)
        log.info("narrowed: %.1f GMACs, drift %.4f (aim %.4f)", graph.gmacs, found, aim)
        return Slimmed(graph, found, trade_off=trade_off)

    def _narrowest(self, narrowing: Narrowing, aim: float) -> Slimmed:
        best, room = Slimmed(self._base, self._base_drift), aim**2 - self._base_drift**2
        trade_off = self._trade_off(narrowing, _FIRST_ERROR * room / _DRIFT_PER_ROOT_ERROR**2)
        safe, unsafe = 0.0, math.inf
        for trial in range(_MOST_TRIALS):
            found = self._narrowed(narrowing, trade_off, aim)
            if found.drift > aim:
                unsafe = trade_off
            else:
                best, safe = found, trade_off
            if 0.9 * aim <= found.drift <= aim or unsafe < _CLOSE * safe:
                break
            # The error grows about as the trade-off weight does.
            spent = max(found.drift**2 - self._base_drift**2, 1e-12)
            trade_off *= float(np.clip(0.9 * room / spent, 0.1, 4))
            if not safe:  # a dropped branch can hold the drift just above the aim for a long way
                trade_off = min(trade_off, unsafe / 3 ** max(0, trial - 1))
            trade_off = trade_off if safe < trade_off < unsafe else math.sqrt(safe * unsafe)
        return best

    def _trained(self, recovery: Recovery, given: Slimmed, share: float) -> Slimmed:
        """Or `given`, if that is nearer to the original."""
        graph = recovery.train(given.graph, share)
        found = self._drift(graph) if graph else math.inf
        log.info("recovered: drift %.4f, from %.4f", found, given.drift)
        if graph and found < given.drift:
            return dataclasses.replace(given, graph=graph, drift=found)
        return given

    def _recovered(
        self, recovery: Recovery, narrowing: Narrowing, given: Slimmed, aim: float
    ) -> Slimmed:
        safe = self._trained(recovery, given, _FIRST_RECOVERY)
        if not (given.trade_off and 0 < safe.drift < _LEAST_GAIN * given.drift):
            return self._trained(recovery, safe, 1 - _FIRST_RECOVERY)
        more = min(4, (_LEAST_GAIN * aim / safe.drift) ** 2)
        bolder = self._narrowed(narrowing, more * given.trade_off, aim)
        bolder = self._trained(recovery, bolder, 1 - _FIRST_RECOVERY)
        return bolder if bolder.drift <= aim else safe

    def within(self, aim: float) -> Slimmed:
        """A later call must have a lower aim."""
        if self._narrowing is None or self._base_drift > 0.85 * aim:
            self._narrowing = None
            self._take_surrogates(_SURROGATE_SHARE * aim)
            self._narrowing = Narrowing(self._base, self._images, self._costs)
        best = self._narrowest(self._narrowing, aim)
        if self._recovery and best.drift:
            best = self._recovered(self._recovery, self._narrowing, best, aim)
        return dataclasses.replace(best, changes=self._changes(best))

    def _changes(self, slimmed: Slimmed) -> dict[str, Any]:
        before, after = self._base.by_name(), slimmed.graph.by_name()
        pairs = [(before[name], node) for name, node in after.items() if name in before]
        return {
            "surrogates": {surrogate.site: surrogate.label for surrogate in self._chosen},
            "low_rank_convs": sum(name.endswith(".narrow") for name in after),
            "narrowed_tensors": sum(new.channels < old.channels for old, new in pairs),
            "dropped_branches": sum(
                isinstance(new.layer, Offset) and new.layer is not old.layer for old, new in pairs
            ),
            "recovery_minutes": self._recovery.minutes if self._recovery else 0,
            "drift_before_rounding": slimmed.drift,
        }
