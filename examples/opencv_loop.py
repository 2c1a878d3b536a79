"""python opencv_loop.py BUNDLE VIDEO: print the largest object's box in each frame."""

import sys
from collections.abc import Iterator

import cv2
import numpy as np

import mfnet


def frames(capture: cv2.VideoCapture) -> Iterator[np.ndarray]:
    while (bgr := capture.read()[1]) is not None:
        yield bgr


with mfnet.Segmenter(sys.argv[1]) as segmenter:
    found = segmenter.stream(frames(cv2.VideoCapture(sys.argv[2])), format="bgr", lazy=True)
    for index, prediction in enumerate(found):
        regions = prediction.regions()
        print(index, regions[0].box if regions else "nothing")
