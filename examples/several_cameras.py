"""python several_cameras.py BUNDLE SOURCE...: a thread a camera, all sharing batches."""

import sys
from concurrent.futures import ThreadPoolExecutor

import av

import mfnet


def watch(source: str) -> str:
    with av.open(source) as camera:
        covers = [(segmenter.submit(f).result() > 127).mean() for f in camera.decode(video=0)]
    return f"{source}: {len(covers)} frames, at most {max(covers):.0%} covered"


sources = sys.argv[2:]
with mfnet.Segmenter(sys.argv[1], max_delay_ms=5) as segmenter:
    with ThreadPoolExecutor(len(sources)) as pool:
        print(*pool.map(watch, sources), sep="\n")
    print(segmenter.stats)
