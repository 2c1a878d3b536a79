"""POST a picture to /segment, and get its mask and detections. It needs the extra `serve`."""

import argparse
import asyncio
import base64
import dataclasses
import io

import cv2
import uvicorn
from PIL import Image
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import mfnet
from mfnet.media.images import read_image

MAX_BYTES, MAX_PIXELS, MAX_CONNECTIONS = 20_000_000, 50_000_000, 64
at_work = asyncio.Semaphore(8)  # pictures decoded at a time: it bounds memory, and fills a batch


def answer(body: bytes) -> JSONResponse:
    try:
        width, height = Image.open(io.BytesIO(body), formats=["JPEG", "PNG", "WEBP"]).size
        if width * height > MAX_PIXELS:
            return JSONResponse({"error": f"send at most {MAX_PIXELS} pixels"}, 413)
        rgb = read_image(io.BytesIO(body))  # upright and in 8 bits, as `mfnet predict` reads it
    except (OSError, ValueError, Image.DecompressionBombError):
        return JSONResponse({"error": "send one whole JPEG, PNG or WebP file as the body"}, 400)
    found = segmenter.submit(rgb, lazy=True).result()  # requests share batches here
    mask = base64.b64encode(cv2.imencode(".png", found.mask())[1]).decode()
    size = {"width": rgb.shape[1], "height": rgb.shape[0]}
    return JSONResponse(size | {"objects": found.record()["objects"], "mask": mask})


async def segment(request: Request) -> JSONResponse:
    body = await request.body()
    async with at_work:
        return await asyncio.to_thread(answer, body)


async def stats(request: Request) -> JSONResponse:
    return JSONResponse(dataclasses.asdict(segmenter.stats))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bundle", help="The bundle to serve.")
parser.add_argument("--host", default="127.0.0.1", help="Default: %(default)s, this machine alone.")
parser.add_argument("--port", type=int, default=8000, help="Default: %(default)s.")
options = parser.parse_args()
routes = [Route("/segment", segment, methods=["POST"]), Route("/stats", stats)]
with mfnet.Segmenter(options.bundle, max_delay_ms=5) as segmenter:
    app = Starlette(routes=routes, max_body_size=MAX_BYTES)
    uvicorn.run(app, host=options.host, port=options.port, limit_concurrency=MAX_CONNECTIONS)
