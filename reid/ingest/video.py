"""Decodes video frames with PyAV, which is imported only when a video is read."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from reid.data.images import MAX_PIXELS, InvalidImageError

if TYPE_CHECKING:
    from av import VideoFrame

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".ts", ".wmv")
# FFmpeg selects a demuxer by content. Playlist demuxers would open other files, so only containers are allowed.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts,asf", "protocol_whitelist": "file"}

type FrameLoader = Callable[[], Image.Image]


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def iterate_video_frames(file: Path, frame_numbers: Sequence[int]) -> Iterator[FrameLoader | InvalidImageError]:
    """For each of the ascending `frame_numbers` (the first frame is 1), yield a loader or the reason for having none.

    The loader converts the decoded frame to upright RGB, and may be called in another thread.
    """
    yielded_count = 0
    try:
        decoded_count = 0
        for decoded_count, frame in enumerate(_decode_frames(file), 1):
            if decoded_count == frame_numbers[yielded_count]:
                yield partial(_convert_frame, frame)
                yielded_count += 1
                if yielded_count == len(frame_numbers):
                    return
        failure = InvalidImageError(f"past the end of the video, which has {decoded_count:,} frames")
    except InvalidImageError as error:
        failure = error
    yield from [failure] * (len(frame_numbers) - yielded_count)


def _decode_frames(file: Path) -> Iterator["VideoFrame"]:
    import av

    if not file.is_file():
        raise InvalidImageError("missing")
    try:
        with file.open("rb") as stream, av.open(stream, "r", container_options=_CONTAINER_OPTIONS) as container:
            if not container.streams.video:
                raise InvalidImageError("a file with no video stream")
            video = container.streams.video[0]
            if video.cctx.width * video.cctx.height > MAX_PIXELS:
                raise InvalidImageError(
                    f"{video.cctx.width} x {video.cctx.height}, past the limit of {MAX_PIXELS:,} pixels"
                )
            video.cctx.thread_type = "AUTO"
            # A damaged frame that FFmpeg skipped or concealed would shift or corrupt the crops that follow it.
            video.cctx.options = {"err_detect": "explode"}
            for frame in container.decode(video):
                if frame.is_corrupt:
                    raise InvalidImageError("in a damaged part of the video")
                yield frame
    except (av.FFmpegError, OSError) as error:
        raise InvalidImageError(f"not decodable as video ({error.strerror})") from None


def _convert_frame(frame: "VideoFrame") -> Image.Image:
    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
