"""Optional packages, and the line that installs them."""

from importlib.util import find_spec


def install_line(module: str, extra: str) -> str | None:
    try:
        if find_spec(module):
            return None
    except ModuleNotFoundError:  # its parent package is missing too
        pass
    return f'{module} is not installed; in the checkout: pip install ".[{extra}]"'
