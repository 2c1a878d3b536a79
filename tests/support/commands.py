"""Running the programs as a user does."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command(*arguments):
    return [sys.executable, "-m", "mfnet", *map(str, arguments)]


def mfnet(*arguments, status=0, **options):
    options.setdefault("text", True)
    done = subprocess.run(command(*arguments), capture_output=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    return done


def refusal(*arguments, **options):
    """The one line that a command fails with."""
    errors = mfnet(*arguments, status=1, **options).stderr
    assert "Traceback" not in errors
    assert errors.splitlines()[-1].startswith("error: "), errors
    return errors.splitlines()[-1]
