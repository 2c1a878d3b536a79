"""Checking an engine against its bundle's stored answers, wherever parity was not run."""

from collections.abc import Callable
from typing import Protocol

from mfnet.bundle import ONNX, REFERENCE, Bundle
from mfnet.engines import onnxruntime, openvino
from mfnet.errors import ParityError
from mfnet.media.images import Floats, Pixels, Size
from mfnet.parity.answers import Answers, Infer, scene_logits
from mfnet.parity.budget import Budget
from mfnet.progress import log


class Executor(Protocol):
    description: str  # names the library's version and the hardware
    batch_sizes: tuple[int, ...]

    def logits(self, images: Pixels) -> Floats: ...


def _plain_cpu_engine(bundle: Bundle) -> Infer | None:
    """The bundle's ONNX in floating point, on whichever CPU library is installed."""
    if not openvino.missing():
        return openvino.in_plain_floats(bundle.file(ONNX))
    if not onnxruntime.missing():
        return onnxruntime.CpuEngine(bundle.file(ONNX), 1).run
    return None


def stored_answers(bundle: Bundle) -> Answers:
    """Format 1 has masks alone. Where they are blank, its ONNX supplies the logits."""
    answers = Answers.read(bundle.file(REFERENCE))
    budget = Budget.of(bundle.manifest.parity["budget"])
    if answers.logits is not None or answers.verdict(list(answers.masks), budget).status == "pass":
        return answers
    if infer := _plain_cpu_engine(bundle):
        logits = Answers.of(infer, bundle.manifest.size, answers.scenes).logits
        return Answers(answers.scenes, answers.masks, logits)
    log.warning(
        "%s stores only blank masks to check this engine by; export it again, or install the "
        "cpu extra so that its ONNX can be consulted",
        bundle.folder,
    )
    return answers


def batch_misses(
    answers: Answers, executor: Executor, size: Size, budget: Budget, least: int = 1
) -> list[str]:
    """Of every batch size, from `least` up, that has a graph of its own."""
    return [
        f"in a batch of {batch}: {miss}"
        for batch in executor.batch_sizes
        if batch >= least
        for miss in answers.misses(
            scene_logits(executor.logits, answers.scenes, size, batch), budget
        )
    ]


def check_engine(bundle: Bundle, executor: Executor, predict: Callable[[Pixels], Pixels]) -> None:
    """The engine alone, then with the runtime's resizing around it."""
    answers, budget = stored_answers(bundle), Budget.of(bundle.manifest.parity["budget"])
    if not (misses := batch_misses(answers, executor, bundle.manifest.size, budget)):
        verdict = answers.verdict(list(map(predict, answers.scenes)), budget)
        misses = [f"with resizing: {miss}" for miss in verdict.misses]
    if misses:
        raise ParityError(
            f"{executor.description} gives other masks than those stored in {bundle.folder} "
            f"({misses[0]}); export the model again on this machine"
        )
