"""Apply weather to image files, and render previews."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import torch
from PIL import Image

from reid.data.images import decode_image, read_file
from reid.data.shards import ImageSource
from reid.errors import UserError, format_truncated_list
from reid.ingest.image_files import find_images, scan_valid_images
from reid.ingest.scan import ScannedImage
from reid.preprocessing import depth
from reid.preprocessing.weather_jpegs import Crop, render_weather_jpegs
from reid.runtime.device import Device
from reid.storage.paths import StoragePath
from reid.utils.logging import track_progress
from reid.visualization.contact_sheets import Tile, render_contact_sheet
from reid.weather.conditions import WeatherCondition
from reid.weather.limits import validate_image_sizes
from reid.weather.names import CLEAN

CHUNK_SIZE = 1024  # The number of images whose depth maps are in memory at once.


def apply_weather_to_directory(
    source: Path, destination: Path, condition: WeatherCondition, device: Device, overwrite: bool
) -> int:
    """Write a weathered JPEG under `destination` for each image under `source`, and return their count.

    All inputs and output paths are validated before the first file is written.
    """
    root, names = find_images(source)
    output_files = _plan_output_files(source, root, names, destination, overwrite)
    scanned_images = [image._replace(encoded=b"") for image in scan_valid_images(root, names)]
    validate_image_sizes([(image.height, image.width) for image in scanned_images], condition.uses_lime, names)
    _warn_if_depth_is_slow(condition, len(names), device)
    with track_progress(f"Generating {condition.weather}", len(names)) as advance:
        for chunk in batched(zip(names, scanned_images, output_files, strict=True), CHUNK_SIZE):
            chunk_names, chunk_images, chunk_files = zip(*chunk, strict=True)
            sizes, load_crop = _create_crop_loader(_FileReader(root, chunk_names), chunk_images, condition, device)
            for index, jpeg in render_weather_jpegs(sizes, load_crop, condition, device):
                StoragePath.from_uri(chunk_files[index]).write_bytes(jpeg)
                advance(1)
    return len(names)


def _plan_output_files(
    source: Path, root: Path, names: Sequence[str], destination: Path, overwrite: bool
) -> list[Path]:
    """Return the output path of each of `names`. Raises `UserError` if writing them would lose a file."""
    if destination.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{destination} is inside {source}. Choose a destination outside the source directory.")
    output_files = [(destination / name).with_suffix(".jpg") for name in names]
    input_files = {(root / name).resolve() for name in names}
    name_by_output: dict[Path, str] = {}
    for name, output_file in zip(names, output_files, strict=True):
        if name_by_output.setdefault(output_file, name) != name:
            raise UserError(f"{name_by_output[output_file]} and {name} would both become {output_file}. Rename one.")
        if output_file.resolve() in input_files:
            raise UserError(f"The copy of {name} would replace the input {output_file}. Choose another destination.")
    if not overwrite and (existing_files := [str(file) for file in output_files if file.exists()]):
        raise UserError(
            f"These files exist: {format_truncated_list(existing_files, 3)}. Add --overwrite, or choose another "
            "destination."
        )
    return output_files


def render_weather_preview(
    encoded_images: Sequence[bytes], conditions: Sequence[WeatherCondition], device: Device
) -> Image.Image:
    """Return a sheet with a row per image: clean, then in each of `conditions`, which must share a depth source."""
    clean_images = [decode_image(encoded) for encoded in encoded_images]
    use_lime = any(condition.uses_lime for condition in conditions)
    validate_image_sizes([(image.height, image.width) for image in clean_images], use_lime)
    depth_condition = max(conditions, key=lambda condition: condition.needs_dpt)
    _warn_if_depth_is_slow(depth_condition, len(clean_images), device)
    scanned_images = list(map(ScannedImage.from_image, encoded_images, clean_images))
    sizes, load_crop = _create_crop_loader(encoded_images, scanned_images, depth_condition, device)
    rows = [[Tile(image)] for image in clean_images]
    for condition in conditions:
        for index, jpeg in render_weather_jpegs(sizes, load_crop, condition, device):
            rows[index].append(Tile(decode_image(jpeg)))
    return render_contact_sheet(rows, [CLEAN, *(condition.weather for condition in conditions)])


@dataclass(frozen=True)
class _FileReader:
    root: Path
    names: Sequence[str]

    def __getitem__(self, index: int) -> bytes:
        return read_file(str(self.root / self.names[index]))


def _create_crop_loader(
    encoded_images: ImageSource, scanned_images: Sequence[ScannedImage], condition: WeatherCondition, device: Device
) -> tuple[list[tuple[int, int]], Callable[[int], Crop]]:
    """Estimate depth if `condition` needs it, and return the `sizes` and `load` of `render_weather_jpegs`."""
    depth_maps = depth.estimate_depth(encoded_images, len(scanned_images), device) if condition.needs_dpt else []
    sizes = [(image.height, image.width) for image in scanned_images]

    def load_crop(index: int) -> Crop:
        image, depth_map = scanned_images[index], depth_maps[index] if depth_maps else None
        return Crop(encoded_images[index], sizes[index], image.brightness, image.hash, depth_map)

    return sizes, load_crop


def _warn_if_depth_is_slow(condition: WeatherCondition, image_count: int, device: Device) -> None:
    if condition.needs_dpt and not device.is_gpu:
        depth.warn_if_slow(image_count, torch.get_num_threads())
