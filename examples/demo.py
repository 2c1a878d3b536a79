"""Export the built-in model, segment a generated clip, and compare with eager PyTorch."""

import subprocess
import sys
from pathlib import Path

from PIL import Image

from mfnet.media.scenes import camouflage_clip


def mfnet(*arguments: object) -> None:
    print("\n$ mfnet", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "mfnet", *map(str, arguments)], check=True)


folder = Path(sys.argv[1])
(folder / "frames").mkdir(parents=True, exist_ok=True)
for index, (rgb, _) in enumerate(camouflage_clip(seed=0, frames=90)):
    Image.fromarray(rgb).save(folder / f"frames/{index}.jpg", quality=95)

mfnet("export", "--fp16", "--target", "cpu", "-o", folder / "bundle")
mfnet("video", folder / "bundle", folder / "frames", "-o", folder / "overlay.mp4")
mfnet("benchmark", folder / "bundle", "--seconds", 1, "--html", folder / "report.html")
print(f"\nLook at {folder / 'overlay.mp4'} and {folder / 'report.html'}")
