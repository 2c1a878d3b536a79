"""The search for the cheapest model inside the parity budget.

It tries the cheapest first. After a miss it backs off whichever did the harm, slimming or INT8,
by as much as the miss suggests, and ends at the unslimmed model with next to no INT8.
"""

import math
from dataclasses import dataclass
from typing import Any

from mfnet.errors import InputError, ParityError
from mfnet.export.convs import is_dense
from mfnet.export.graph import Graph
from mfnet.export.judge import Judge
from mfnet.export.lowering import lower, with_run_time_weights
from mfnet.export.pictures import Pictures
from mfnet.export.profiles import PROFILES
from mfnet.export.qdq import QuantisedConv
from mfnet.export.quantise import Quantiser
from mfnet.export.slim.rates import measured_profile
from mfnet.export.slim.slimmer import Slimmer
from mfnet.export.workshop import Workshop
from mfnet.parity.budget import Budget
from mfnet.parity.verdict import Verdict, describe
from mfnet.progress import log

# The share of the drift budget that the search spends; the rest is for images it has not seen.
MARGIN = 0.72
# Masks sparser than this get a proportionally lower target, or an all-black one would pass.
_TYPICAL_COVER = 0.12
# Of the target, at first. It is under half because slimming's errors move whole regions, which
# costs the scores more than the same drift from rounding.
_SLIMMING_SHARE = 0.42
_SPARES = (0.0, 0.5, 0.8, 0.95, 0.995)
_MOST_SLIMMINGS = 4
CALIBRATION_VIEWS, SLIMMING_VIEWS = 128, 576


@dataclass(frozen=True)
class Attempt:
    aim: float  # the drift allowed to slimming; 0 for none
    spare: int  # an index into _SPARES


class Search:
    def __init__(
        self, workshop: Workshop, pictures: Pictures, judge: Judge, budget: Budget, *, slim: bool
    ) -> None:
        self._workshop, self._pictures, self._judge, self._budget = (
            workshop,
            pictures,
            judge,
            budget,
        )
        self._manifest, self._slim = workshop.manifest, slim
        self._profile = PROFILES[workshop.backend.conventions]
        self._int8 = self._manifest.precision == "int8"
        self._target = MARGIN * budget.drift * min(1, judge.mean_probability / _TYPICAL_COVER)
        self._views = pictures.views(SLIMMING_VIEWS if slim else CALIBRATION_VIEWS * self._int8)

    def _slimmer(self, graph: Graph) -> Slimmer:
        references = map(self._judge.reference, range(len(self._judge.cases)))
        if self._judge.compare(references, self._budget).status == "inconclusive":
            raise InputError(
                "the checkpoint finds next to nothing in these images, so slimming cannot be "
                "judged on them; give images with objects of the kind it was trained on"
            )
        if self._workshop.runs_here:
            log.info("timing %s on this machine", self._manifest.target)
            self._profile = measured_profile(self._workshop, self._profile, self._views)
        return Slimmer(graph, self._views, self._judge, self._profile.costs)

    def _quantised(self, graph: Graph, quantiser: Quantiser, spare: int) -> Graph:
        graph = quantiser.build(_SPARES[spare])
        self._manifest.quantisation = {
            "rules": self._profile.name,
            "int8_convs": sum(isinstance(n.layer, QuantisedConv) for n in graph.nodes()),
            "float_convs": sum(is_dense(n.layer) and n.pixels > 1 for n in graph.nodes()),
            "calibration_images": min(CALIBRATION_VIEWS, len(self._pictures.fitting)),
        }
        return graph

    def _next(
        self, last: Attempt, slimming: float, verdict: Verdict, slimmings: int
    ) -> Attempt | None:
        """`slimming` is the drift before any rounding; errors add in quadrature."""
        rounding = math.sqrt(max(0.0, verdict.drift**2 - slimming**2))
        can_spare = self._int8 and last.spare + 1 < len(_SPARES)
        if can_spare and (not last.aim or rounding > 0.75 * self._target):
            left = (0.65 if last.aim else 0.95) * self._target / max(rounding, 1e-9)
            needed = 1 - (1 - _SPARES[last.spare]) * left**2
            enough = [i for i, spare in enumerate(_SPARES) if spare >= needed and i > last.spare]
            return Attempt(last.aim, min(enough, default=len(_SPARES) - 1))
        if not last.aim:
            return None
        room = 0.95 * math.sqrt(max(0.0, self._target**2 - rounding**2))
        aim = min(room, (0.7 if verdict.misses else 0.9) * slimming)
        return Attempt(aim if slimmings < _MOST_SLIMMINGS else 0.0, last.spare)

    def _compare_with_fp16(self, graph: Graph, facts: dict[str, Any]) -> None:
        facts["milliseconds"] = 1000 * self._workshop.seconds()
        if self._int8:
            with self._workshop.scratch("fp16") as other:
                other.build(graph)
                facts["fp16_milliseconds"] = half = 1000 * other.seconds()
            if half < facts["milliseconds"]:
                log.warning(
                    "INT8 is slower than FP16 on this machine (%.1f ms against %.1f); "
                    "export with --fp16 instead",
                    facts["milliseconds"],
                    half,
                )

    def run(self, original: Graph) -> None:
        """Leave the chosen model in the workshop, or raise ParityError."""
        manifest, slimmer = self._manifest, self._slimmer(original) if self._slim else None
        attempt = Attempt(_SLIMMING_SHARE * self._target if slimmer else 0.0, 0)
        tried: list[tuple[Verdict, str]] = []
        aims: list[float] = []
        while True:
            if attempt.aim not in aims:
                aims.append(attempt.aim)
                graph, drift, facts = original, 0.0, None
                if slimmer and attempt.aim:
                    graph, drift, facts = slimmer.within(attempt.aim)
                manifest.gmacs, manifest.slimming = round(graph.gmacs, 2), facts
                graph = lower(graph, self._profile, manifest.precision)
                views = self._views[:CALIBRATION_VIEWS]
                quantiser = Quantiser(graph, views, self._profile) if self._int8 else None
            label = f"{manifest.precision} at {manifest.gmacs:.1f} GMACs"
            built = self._quantised(graph, quantiser, attempt.spare) if quantiser else graph
            if slimmer and facts:  # rounding has a bias of its own
                built = slimmer.centred(
                    with_run_time_weights(built, self._profile, manifest.precision)
                )
            if manifest.quantisation:
                label += f" with {manifest.quantisation['float_convs']} convs in float"
            log.info("building %s for %s", label, manifest.target)
            self._workshop.build(built)
            verdict = self._workshop.check(self._judge, self._budget, self._pictures.description)
            log.info("  %s", describe(manifest.parity))
            tried.append((verdict, label))
            following = self._next(attempt, drift, verdict, len(aims))
            if not verdict.misses and (verdict.drift <= self._target or following is None):
                break
            if following is None:
                closest, label = min(tried, key=lambda entry: entry[0].drift)
                raise ParityError(
                    f"nothing was written, as no model met the budget; the closest was {label}: "
                    f"{', '.join(closest.misses or verdict.misses)}"
                )
            log.info("  backing off, to leave a margin (drift %.4f or less)", self._target)
            attempt = following
        if facts is not None:
            facts["ranked_by"] = (
                "measured time" if self._workshop.runs_here else "arithmetic and traffic"
            )
            if self._workshop.runs_here:
                self._compare_with_fp16(graph, facts)
        elif slimmer:
            log.warning("this checkpoint tolerates no slimming within the budget")
