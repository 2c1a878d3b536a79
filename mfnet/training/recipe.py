"""How a model is trained."""

from dataclasses import dataclass, replace

from mfnet.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """The defaults are the MFNet paper's."""

    epochs: int | None = 60  # None: as many as fit in `minutes`
    minutes: float | None = None
    batch: int = 16
    learning_rate: float = 1e-4
    warmup: float = 0.0  # the share of the run over which the rate rises from zero
    weight_decay: float = 0.0
    strong_augmentation: bool = False
    empty_share: float = 0.0  # the share of samples replaced by object-free crops
    small_share: float = 0.0  # the share of samples shrunk into an object-free surround
    echoes: int = 1  # how many times a frozen transformer's tokens for one sample are used
    loss_stride: int = 1  # the loss is taken at the input's size divided by this
    freeze: bool = False  # hold the backbone's slowest-to-train, most generic layers fixed
    eroded: bool = False
    merge_labels: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "minutes", "batch", "learning_rate", "echoes"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name.replace('_', ' ')} is {value}; it must be above 0")
        if self.epochs is None and self.minutes is None:
            raise InputError("a run needs a number of epochs or of minutes")

    def rate(self, done: float) -> float:
        """The learning rate once the share `done` of the run has passed: poly 0.9."""
        rising = min(1.0, 0.02 + done / self.warmup) if self.warmup else 1.0
        return float(self.learning_rate * rising * max(0.0, 1 - done) ** 0.9)


_NARROW = Recipe(
    batch=8,
    warmup=0.03,
    weight_decay=0.05,
    strong_augmentation=True,
    empty_share=0.2,
    small_share=0.15,
    loss_stride=2,
)
RECIPES = {
    "mfnet": Recipe(),
    "cinet": Recipe(eroded=True),
    "mfnet-s": replace(_NARROW, learning_rate=8e-4, freeze=True),
    # With five echoes, the head gets about as much of a CPU's time as the transformer.
    "mfnet-v": replace(_NARROW, epochs=4, learning_rate=2e-3, echoes=5),
}
