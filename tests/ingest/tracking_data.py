"""Miniature tracking data, in which a crop's pixels identify its frame."""

import av
import numpy as np
from PIL import Image

from tests.helpers import create_image, run_cli

FRAME_SIZE = (96, 64)
FRAME_COUNT = 8
TRACK_COUNT = 3
OPTIONS = ("--frame-stride", 1, "--min-frame-gap", 3)


def get_box(frame, track):
    """Return (left, top, width, height). Frames and tracks count from 1."""
    return 25 * track - 22 + frame, 10 + track, 20, 16


def list_boxes(track_count=TRACK_COUNT):
    """Return (frame, track, left, top, width, height) tuples, ordered by track as in UAVDT."""
    return [
        (frame, track, *get_box(frame, track))
        for track in range(1, track_count + 1)
        for frame in range(1, FRAME_COUNT + 1)
    ]


def create_frame(sequence, frame):
    return create_image((sequence, frame), FRAME_SIZE)


def write_frames(directory, sequence, pattern="{:06}.png", first_number=1):
    directory.mkdir(parents=True, exist_ok=True)
    for frame in range(1, FRAME_COUNT + 1):
        create_frame(sequence, frame).save(directory / pattern.format(frame - 1 + first_number))


def write_video(file, sequence, codec="ffv1", pixel_format="bgr0", rotation=0):
    """The default codec is lossless. With `rotation`, the stored frames must be rotated by it to be upright."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, rate=30)
        stream.cctx.width, stream.cctx.height = FRAME_SIZE[::-1] if rotation % 180 else FRAME_SIZE
        stream.cctx.pix_fmt = pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in range(1, FRAME_COUNT + 1):
            image = create_frame(sequence, frame).rotate(-rotation, Image.Resampling.NEAREST, expand=True)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")))
        container.mux(stream.encode())


def write_boxes(file, rows, separator=",", header=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(header + "".join(separator.join(map(str, row)) + "\n" for row in rows))
    return file


def import_tracks(source, *options, name="tracks"):
    return run_cli("data", "import", source, "--name", name, "--json", *OPTIONS, *options)
