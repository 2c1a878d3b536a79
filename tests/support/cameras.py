"""An RTSP camera and an HLS broadcast, on loopback."""

import re
import struct
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer

import av

from tests.support.clips import picture

_SDP = "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"


@contextmanager
def serving(server):
    """Yields the server's address."""
    server.daemon_threads = True
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def serving_folder(folder, on_request=lambda path: None):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            on_request(self.path)
            return super().send_head()

        def log_message(self, *details):
            pass

    return serving(ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)))


def _rtp_packets(count):
    """Interleaved, with one NAL unit each. Every session's clock starts again."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.framerate = 48, 64, "yuv420p", 30
    encoder.options, encoder.thread_count = {"tune": "zerolatency"}, 1
    number = 0
    for index in range(count):
        (packet,) = encoder.encode(av.VideoFrame.from_ndarray(picture(index)))
        units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
        for unit in units:
            kind = 96 | 128 * (unit is units[-1])
            rtp = struct.pack(">BBHII", 128, kind, number, 3000 * index, 1) + unit
            yield struct.pack(">cBH", b"$", 0, len(rtp)) + rtp
            number += 1


def rtsp_camera(sessions):
    """Each session is a number of frames and how long to stay silent before hanging up. After the
    last, callers are hung up on. UDP is agreed to and never arrives, as behind a firewall."""
    sessions = list(sessions)

    class Handler(StreamRequestHandler):
        def answer(self, request):
            headers = dict(line.split(": ", 1) for line in request[1:])
            reply = {"CSeq": headers["CSeq"], "Session": "1"}
            body = _SDP if request[0].startswith("DESCRIBE") else ""
            if "Transport" in headers:
                reply["Transport"] = self.transport = headers["Transport"]
            reply["Content-Length"] = len(body)
            lines = ["RTSP/1.0 200 OK", *(f"{key}: {value}" for key, value in reply.items())]
            self.wfile.write("\r\n".join([*lines, "", body]).encode())

        def handle(self):
            while sessions:
                request = list(iter(lambda: self.rfile.readline().decode().strip(), ""))
                if not request:
                    return
                self.answer(request)
                if request[0].startswith("PLAY"):
                    count, silence = sessions.pop(0)
                    with suppress(OSError):
                        if "TCP" in self.transport:
                            self.wfile.write(b"".join(_rtp_packets(count)))
                        time.sleep(silence)
                    return

    return serving(ThreadingTCPServer(("127.0.0.1", 0), Handler))


def write_playlist(path, segments, *, finished):
    """Of one-second segments, by their numbers."""
    head = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", f"#EXT-X-MEDIA-SEQUENCE:{segments[0]}"]
    body = [f"#EXTINF:1.0,\n{path.stem}{number}.ts" for number in segments]
    path.write_text("\n".join([*head, *body, "#EXT-X-ENDLIST" if finished else "", ""]))
