"""The failures a caller can react to. Each message is one line that names the way out."""


class MfnetError(Exception):
    """Base of every error this package raises on purpose."""


class InputError(MfnetError, ValueError):
    """A frame, file, folder or option that cannot be used."""


class CheckpointError(InputError):
    """A file that does not hold usable weights."""


class BundleError(InputError):
    """A bundle that is missing, damaged or built for another machine."""


class BackendUnavailableError(MfnetError):
    """A backend, or the hardware it needs, is not on this machine."""


class EngineError(MfnetError):
    """An engine failed to build or run, or gave a non-finite result."""


class ParityError(MfnetError):
    """A compiled model's masks are further from the checkpoint's than the budget allows."""


class ClosedError(MfnetError):
    """The segmenter has been closed."""


def first_line(error: BaseException) -> str:
    """The start of a library's error, which is where the cause is."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
