"""python several_cameras.py BUNDLE SOURCE...: a thread a camera, all sharing batches."""

import sys
from concurrent.futures import ThreadPoolExecutor

import av

import mfnet


def watch(source: str) -> str:
    with av.open(source) as camera:
        found = segmenter.stream(camera.decode(video=0), temporal="fast", lookahead=0, lazy=True)
        covers = [(prediction.logits > 0).mean() for prediction in found]
    return f"{source}: {len(covers)} frames, at most {max(covers):.0%} covered"


sources = sys.argv[2:]
with mfnet.Segmenter(sys.argv[1], max_delay_ms=5) as segmenter:
    with ThreadPoolExecutor(len(sources)) as pool:
        print(*pool.map(watch, sources), sep="\n")
    print(segmenter.stats)
