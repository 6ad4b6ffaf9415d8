import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from reid.data.codec import resize_images
from reid.data.images import LUMINANCE, InvalidImageError, classify_brightness, decode_image
from tests.helpers import create_image

RGB = create_image("source", (48, 32))
GRAY = RGB.convert("L")


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_with_exif_rotation(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_image(RGB.transpose(Image.Transpose.ROTATE_90), image_format, exif=exif, quality=98, subsampling=0)


CASES = {
    "png": (encode_image(RGB, "PNG"), RGB),
    "webp": (encode_image(RGB, "WEBP", lossless=True), RGB),
    "gray": (encode_image(GRAY, "JPEG", quality=98), GRAY),
    "rgba": (encode_image(RGB.convert("RGBA"), "PNG"), RGB),
    "cmyk": (encode_image(RGB.convert("CMYK"), "JPEG", quality=98), RGB),
    "palette": (encode_image(GRAY.convert("P"), "PNG"), GRAY),
    "16-bit png": (encode_image(Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), "PNG"), GRAY),
    "16-bit tiff": (encode_image(Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), "TIFF"), GRAY),
    "rotated jpeg": (encode_with_exif_rotation("JPEG"), RGB),
    "rotated png": (encode_with_exif_rotation("PNG"), RGB),
}


@pytest.mark.parametrize("case", CASES)
def test_decode_image_returns_upright_rgb(case):
    content, expected = CASES[case]
    image = decode_image(content)
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean() < 1.5


def test_decode_image_composites_alpha_over_black():
    assert decode_image(encode_image(Image.new("RGBA", (2, 2), (200, 10, 10, 0)), "PNG")).getpixel((0, 0)) == (0, 0, 0)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "BMP"])
def test_decode_image_rejects_truncated_file(image_format):
    content = encode_image(create_image("large", (200, 200)), image_format)
    with pytest.raises(InvalidImageError):
        decode_image(content[: len(content) * 3 // 4])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(10_000, 9_000), (20_000, 20_000), (17_000, 1)])
def test_decode_image_rejects_oversized_image_from_header(size):
    with pytest.raises(InvalidImageError, match="past the limit"):
        decode_image(encode_image(Image.new("1", size), "PNG")[:200])


def test_classify_brightness_returns_mode_of_luminance_histogram():
    rng = np.random.default_rng(0)
    for upper_bound in [*range(20, 256, 5), 256]:
        pixels = rng.integers(upper_bound // 2, upper_bound, (9, 9, 3), np.uint8)
        counts, _ = np.histogram(pixels @ np.array(LUMINANCE) / 255, bins=4, range=(0, 1.000001))
        assert classify_brightness(Image.fromarray(pixels)) == counts.argmax()
    assert classify_brightness(Image.new("RGB", (2, 2), "white")) == 3


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(300, 170), (20, 31)])
def test_resize_images_matches_pillow_antialiasing(mode, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    expected = image.resize((64, 64), Image.Resampling[mode.upper()])
    assert np.abs(resize_images([image], 64, mode)[0].astype(int) - np.asarray(expected)).max() <= 2
