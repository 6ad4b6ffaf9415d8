"""Compare each batched component with a slow reference implementation."""

import colorsys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, optimize, signal

from reid.data.images import encode_png
from reid.preprocessing.depth import convert_to_meters, estimate_depth
from reid.weather.batch import HEIGHT_AXIS, WIDTH_AXIS, gather_pixels
from reid.weather.depth import build_depth_arrays
from reid.weather.filters import correlate_by_convolution, correlate_by_shifting, get_gaussian_kernel
from reid.weather.haze import dim_pixels_
from reid.weather.lime import estimate_illumination
from reid.weather.noise import generate_quantiles
from reid.weather.packing import PackedArrays, upload_arrays
from reid.weather.resampling import apply_matrices, build_blur_matrices, build_zoom_matrices, resize_bicubic
from reid.weather.streaks import (
    build_streak_arrays,
    compute_otsu_thresholds,
    render_layers_batched,
    render_layers_separately,
    sample_layers,
)
from tests.weather.helpers import create_batch, create_crop, decode_crop, open_scene


def create_random_tensor(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def test_dim_pixels_scales_saturation_and_value():
    pixels = np.random.default_rng(0).integers(0, 256, (200, 3))
    dimmed_pixels = dim_pixels_(torch.tensor(pixels).float()[..., None, None], torch.tensor(0.7))[..., 0, 0].numpy()
    for pixel, dimmed in zip(pixels, dimmed_pixels, strict=True):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        truncation = np.array(colorsys.hsv_to_rgb(hue, 0.7 * saturation, 0.7 * value)) - dimmed
        assert -1e-3 < truncation.min() <= truncation.max() < 1 + 1e-3


@pytest.mark.parametrize("correlate", [correlate_by_convolution, correlate_by_shifting])
def test_correlate_uses_one_kernel_per_image(correlate):
    images, kernels = create_random_tensor(2, 3, 12, 9), (create_random_tensor(2, 5, 3) - 0.4).relu()
    outputs = correlate(images, kernels)
    for index, channel in np.ndindex(2, 3):
        expected = signal.correlate2d(images[index, channel], kernels[index], "valid")
        assert np.allclose(outputs[index, channel], expected, atol=1e-5)


def test_blur_matrices_replicate_the_border_of_each_image():
    images, heights, widths = create_random_tensor(2, 48, 64), torch.tensor([48, 7]), torch.tensor([30, 64])
    kernels = get_gaussian_kernel(80, 20.0).expand(2, -1)
    outputs = apply_matrices(
        images, build_blur_matrices(heights, 48, kernels), build_blur_matrices(widths, 64, kernels)
    )
    for image, output, height, width in zip(images, outputs, heights, widths, strict=True):
        expected = ndimage.gaussian_filter(image[:height, :width].numpy(), 20, mode="nearest", radius=80)
        assert np.allclose(output[:height, :width], expected, atol=1e-5)


@pytest.mark.parametrize(("size", "padding"), [((37, 600), 5), ((1, 90), 5), ((256, 256), 0)])
def test_resize_bicubic_matches_pillow(size, padding):
    images = create_random_tensor(1, 256, 256)
    resized = resize_bicubic(images, np.array([size]), (size[0] + padding, size[1] + padding))
    expected = Image.fromarray(images[0].numpy()).resize(size[::-1], Image.Resampling.BICUBIC)
    assert np.allclose(resized[0, : size[0], : size[1]], expected, atol=1e-4)


def test_zoom_matrices_enlarge_about_the_center():
    offsets = torch.arange(64) - 31.5
    zoomed = build_zoom_matrices(torch.tensor([2.5]), 64)[0] @ torch.sin(offsets / 3)
    assert torch.allclose(zoomed, torch.sin(offsets / 3 / 2.5), atol=0.01)


def test_otsu_thresholds_minimize_the_within_class_variance():
    levels = np.random.default_rng(0).gamma(2, [[8], [20], [3]], (3, 500)).clip(0, 255).astype(np.int64)
    for row, threshold in zip(levels, compute_otsu_thresholds(torch.from_numpy(levels)), strict=True):
        variances = {
            level: sum(len(part) * part.var() for part in (row[row <= level], row[row > level]))
            for level in np.unique(row)[:-1]
        }
        assert threshold == min(variances, key=variances.get)


def test_streak_layers_are_the_same_batched_and_separately(cpu):
    rng = np.random.default_rng(0)
    textures = [sample_layers(rng) for _ in range(4)]
    textures[0] = [textures[0][0]._replace(zoom_factor=1), textures[0][1]._replace(zoom_factor=3.5)]
    parameters = upload_arrays(build_streak_arrays(textures), cpu)
    assert (render_layers_batched(parameters) != render_layers_separately(parameters)).float().mean() < 1e-4


def test_generate_quantiles_matches_unsigned_arithmetic():
    def hash_position(key, position):
        state = (position * 0x61C88647 + key) % 2**32
        for multiplier in (0x21F0AAAD, 0x735A2D97):
            state = (state ^ state >> 15) * multiplier % 2**32
        return state >> 16

    keys = np.array([0, 12345, 2**31, 2**32 - 1], np.uint32)
    expected = [[hash_position(key, position) for position in range(100)] for key in keys.tolist()]
    assert generate_quantiles(torch.from_numpy(keys.view(np.int32)), 100).tolist() == expected


def test_packed_arrays_preserve_values_shapes_and_dtypes(cpu):
    dictionaries = [
        {"flags": np.array([True, False, True]), "transposed": np.arange(6).reshape(2, 3).T},
        {"half": np.full((1, 3), 0.5, np.float16), "keys": np.array([-7], np.int32)},
    ]
    for arrays, tensors in zip(dictionaries, PackedArrays.pack(dictionaries, cpu).upload(cpu), strict=True):
        for name, array in arrays.items():
            np.testing.assert_array_equal(tensors[name].numpy(), array, strict=True)


def test_source_indices_reflect_at_the_border_of_each_crop(cpu):
    crop = create_crop(open_scene("day").resize((21, 30)))
    batch = create_batch([crop], cpu)
    indices = [torch.from_numpy(batch.metadata.get_source_indices(axis, 9)) for axis in (HEIGHT_AXIS, WIDTH_AXIS)]
    expected = np.pad(decode_crop(crop), ((9, 9), (9, 9), (0, 0)), "reflect")
    assert np.array_equal(gather_pixels(batch.pixels, *indices)[0, :, :48, :39].permute(1, 2, 0), expected)


def test_estimate_illumination_minimizes_the_lime_objective():
    pixels = torch.from_numpy(np.array(open_scene("dusk").resize((9, 7)))).permute(2, 0, 1)[None].double()
    pixels *= 6  # Without more contrast, the optimum is a constant map.
    initial_map = pixels[0].amax(0).numpy() / 255

    def compute_gradient(values):
        return np.stack([np.roll(values, -1, axis) - values for axis in (0, 1)])

    def compute_objective(flat_map):
        values = flat_map.reshape(initial_map.shape)
        smoothness = np.sqrt(compute_gradient(values) ** 2 + 1e-9) / (abs(compute_gradient(initial_map)) + 1)
        return np.square(values - initial_map).sum() + smoothness.sum()

    optimum = optimize.minimize(compute_objective, initial_map.ravel(), method="BFGS").x.reshape(initial_map.shape)
    assert optimum.std() > 0.05
    assert np.abs(estimate_illumination(pixels.float())[0].numpy() - optimum.clip(0.001, 1) ** 0.7).max() < 0.02


def test_ground_depth_runs_from_65_to_22_meters(cpu):
    metadata = create_batch([create_crop(Image.new("RGB", (9, 21)))], cpu).metadata
    assert np.allclose(1 / build_depth_arrays(metadata)["ground_depth"][0, 0, :21, 0], np.linspace(1 / 65, 1 / 22, 21))


def test_convert_to_meters_inverts_and_clamps_disparity():
    meters = convert_to_meters(torch.tensor([-1.0, 1.0, 10.0])[:, None, None].expand(3, 384, 384))
    assert (meters.shape, meters.dtype) == ((3, 96, 96), torch.float16)
    assert meters[:, 0, 0].tolist() == pytest.approx([255, 255, 46.72], abs=0.03)


@pytest.mark.slow
def test_estimate_depth_matches_the_dpt_image_processor(cpu):
    from transformers import AutoImageProcessor, DPTForDepthEstimation

    image = open_scene("day")
    (depth_map,) = estimate_depth([encode_png(image)], 1, cpu)
    inputs = AutoImageProcessor.from_pretrained("Intel/dpt-large")(images=image, return_tensors="pt")
    with torch.no_grad():
        disparity = DPTForDepthEstimation.from_pretrained("Intel/dpt-large")(**inputs).predicted_depth
    assert np.median(np.abs(depth_map / convert_to_meters(disparity)[0].numpy() - 1)) < 0.01
