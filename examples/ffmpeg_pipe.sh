#!/usr/bin/env bash
# ffmpeg_pipe.sh BUNDLE IN OUT: ffmpeg decodes and encodes, and mfnet makes the masks between.
set -euo pipefail
size=1280x720 rate=30

ffmpeg -v error -i "$2" -s $size -r $rate -f rawvideo -pix_fmt rgb24 - |
  mfnet video "$1" - --frame-size $size -o - |
  ffmpeg -v error -f rawvideo -pix_fmt gray -s $size -r $rate -i - -pix_fmt yuv420p "$3"
