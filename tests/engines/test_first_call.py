"""pybind11 sets NumPy up on a module's first use of it, and two threads that do so deadlock."""

import subprocess
import sys

import pytest

from tests.support import toy

# The set-up parses NumPy's version, so a sleep there makes the threads meet inside it.
SCRIPT = """
import faulthandler, sys, time
from concurrent.futures import ThreadPoolExecutor
import numpy, numpy.lib
from mfnet.bundle import Bundle
from mfnet.engines import targets
from mfnet.engines.base import Placement

parse = numpy.lib.NumpyVersion.__init__
numpy.lib.NumpyVersion.__init__ = lambda *arguments: time.sleep(0.5) or parse(*arguments)
faulthandler.dump_traceback_later(90, exit=True)

def first_call(_):
    engine = targets.load(Bundle.open(sys.argv[1]), Placement())
    images = numpy.zeros((1, 64, 64, 3), "uint8")
    return [logits.shape for logits in ThreadPoolExecutor(2).map(engine.run, [images] * 2)]

print(sum(ThreadPoolExecutor(2).map(first_call, range(2)), []).count((1, 1, 64, 64)))
"""


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_threads_may_open_engines_and_make_their_first_calls_together(target, tmp_path):
    bundle = toy.write_bundle(tmp_path / "bundle", target)
    done = subprocess.run([sys.executable, "-c", SCRIPT, bundle], capture_output=True, text=True)
    assert done.stdout == "4\n", done.stderr
