"""What mypy makes of a user's program."""

import os
import re
import subprocess
import sys

from tests.support.commands import ROOT

PROGRAM = """
import mfnet

mfnet.Segmentor("bundle")  # attr-defined
mfnet.export_engine("net.pth", "bundle", precision="int4")  # arg-type
mfnet.export_engine("net.pth", "bundle", calibrate="images")  # call-arg

async def use(frame: object) -> None:
    with mfnet.Segmenter("bundle") as segmenter:
        segmenter.predict(frame, fromat="bgr")  # call-overload
        segmenter.stream([frame], temporal="quick")  # call-overload
        await segmenter.predict_async(frame, fromat="bgr")  # call-overload
        mfnet.find_regions(segmenter.predict(frame, format="bgr"))[0].area  # attr-defined
        mfnet.find_regions(segmenter.predict(frame, lazy=True))  # arg-type
        (await segmenter.submit(frame, lazy=True)).record()["object"]  # typeddict-item
        for prediction in segmenter.stream([frame], lazy=True):
            prediction.regions()[0].box.left + 1
            prediction.masks()  # attr-defined
"""
# PyTorch alone would take a minute to check.
CONFIGURATION = """
[mypy]
follow_imports = skip
follow_imports_for_stubs = true
ignore_missing_imports = true
[mypy-mfnet,mfnet.errors,mfnet.bundle,mfnet.runtime.*,mfnet.export.api,mfnet.media.images,numpy.*]
follow_imports = silent
"""


def test_mistakes_in_using_the_api_are_caught(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(CONFIGURATION)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    found = re.findall(r"^program.py:(\d+): error: .*\[([a-z-]+)\]$", done.stdout, re.M)
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = {(str(number), line.split("# ")[1]) for number, line in lines if "# " in line}
    assert set(found) == expected, done.stdout
