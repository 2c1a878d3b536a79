"""python pycuda_frames.py BUNDLE IMAGE: frame and mask stay on the GPU. Not yet run on a GPU."""

import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  (not autoinit, whose context is private)
from PIL import Image
from pycuda import driver, gpuarray

import mfnet

stream = driver.Stream()
frame = gpuarray.to_gpu_async(np.array(Image.open(sys.argv[2]).convert("RGB")), stream=stream)
mask = gpuarray.empty(frame.shape[:2], np.uint8)

with mfnet.Segmenter(sys.argv[1]) as segmenter:
    segmenter.predict(frame, out=mask, cuda_stream=stream)
print(mfnet.find_regions(mask.get()))
