"""Reading, decoding and encoding of image files."""

import hashlib
import io
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".png", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pnm"),
)
FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, BMP, TIFF or PPM"
MAX_PIXELS = 80_000_000
MAX_SIDE = 16_384
MAX_FILE_BYTES = 512 * 2**20
LUMINANCE = (0.2125, 0.7154, 0.0721)
BRIGHTNESS_CLASSES = ("night", "dusk", "day", "bright")

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "AVIF")
_SIZE_LIMIT_MESSAGE = f"past the limit of {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"

# `decode_image` enforces MAX_PIXELS, which is lower than Pillow's limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class InvalidImageError(Exception):
    """A file is not a usable image. The message is a short phrase, such as "missing", to follow the file name."""


def read_file(path: str) -> bytes:
    """Return the content of `path`. Raises `InvalidImageError` if it is unreadable or exceeds MAX_FILE_BYTES."""
    try:
        with open(path, "rb") as file:
            if file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
                raise InvalidImageError(f"past the limit of {MAX_FILE_BYTES >> 20} MiB")
            file.seek(0)
            return file.read()
    except FileNotFoundError:
        raise InvalidImageError("missing") from None
    except (OSError, ValueError) as error:
        raise InvalidImageError(f"unreadable: {getattr(error, 'strerror', error)}") from None


def decode_image(encoded: bytes) -> Image.Image:
    """Decode `encoded` to 8-bit RGB (see `convert_to_upright_rgb`). Raises `InvalidImageError` on failure."""
    if not encoded:
        raise InvalidImageError("empty")
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise InvalidImageError(f"{image.width} x {image.height}, {_SIZE_LIMIT_MESSAGE}")
        image.load()
        return convert_to_upright_rgb(image)
    except Image.DecompressionBombError:
        raise InvalidImageError(_SIZE_LIMIT_MESSAGE) from None
    except UnidentifiedImageError:
        raise InvalidImageError(f"not a {FORMAT_NAMES} image") from None
    except (OSError, SyntaxError, ValueError, RuntimeError):
        raise InvalidImageError("cut off or damaged") from None


def convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, reduce 16 bits to 8, composite any alpha channel over black, and convert to RGB."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise InvalidImageError("32-bit, so its range is unknown")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def encode_jpeg(image: Image.Image, quality: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling="4:2:0")
    return buffer.getvalue()


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def encode_for_filename(filename: str, image: Image.Image) -> bytes:
    """Encode `image` as PNG if `filename` ends in .png, and as JPEG otherwise."""
    return encode_png(image) if filename.lower().endswith(".png") else encode_jpeg(image, quality=90)


def compute_content_hash(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:32]


def classify_brightness(image: Image.Image) -> int:
    """Return the index into BRIGHTNESS_CLASSES: the mode of the image's luminance histogram with four equal bins."""
    # Pillow rounds to nearest, so the offset makes each pixel floor(4 Y); pure white lands in a fifth bin.
    counts = image.convert("L", (*(4 / 255 * weight for weight in LUMINANCE), -0.5)).histogram()
    return int(np.argmax([*counts[:3], counts[3] + counts[4]]))
