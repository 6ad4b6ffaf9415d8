"""Renders an aerial image of a 3D vehicle model, with its view mask."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from reid.data.masks import FRONT
from reid.ingest.synthetic.vehicles import LAMPS, Solid

GROUND_COLORS = [(92, 94, 98), (120, 120, 122), (158, 156, 150), (186, 182, 172), (98, 122, 72), (150, 126, 96)]
PAVED_GROUND_COUNT = 4  # The first entries of GROUND_COLORS are paved, and get road markings.
NIGHT_PROBABILITY = 0.12
OVERSAMPLING = 2


class SceneParameters(NamedTuple):
    azimuth: float  # Of the camera, in radians.
    elevation: float
    distance: float  # In meters.
    margins: np.ndarray  # (2, 2): (before, after) x (horizontal, vertical), as fractions of the vehicle's extent.
    sun: np.ndarray  # (3,) unit vector.
    is_night: bool

    @property
    def altitude(self) -> float:
        return self.distance * float(np.sin(self.elevation))


def sample_scene(rng: np.random.Generator) -> SceneParameters:
    """Sample the camera pose and the lighting. These are the first values that `render_vehicle` takes from `rng`."""
    return SceneParameters(
        azimuth=rng.uniform(0, 2 * np.pi),
        elevation=np.radians(rng.uniform(18, 62)),
        distance=rng.uniform(15, 45),
        margins=rng.uniform(0.04, 0.16, (2, 2)),
        sun=_compute_direction(rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(40, 80))),
        is_night=rng.random() < NIGHT_PROBABILITY,
    )


class Camera:
    """A pinhole camera whose image is cropped around the vehicle, with margins like a detector's."""

    def __init__(self, vehicle: Solid, scene: SceneParameters) -> None:
        azimuth, distance = scene.azimuth, scene.distance
        backward = _compute_direction(azimuth, scene.elevation)
        right = np.array([-np.sin(azimuth), np.cos(azimuth), 0])
        self.position = distance * backward
        self._axes = np.stack([right, np.cross(right, backward), -backward], axis=1)
        self._focal_length, self._origin = 600 * OVERSAMPLING, np.zeros(2)
        outline = self.project(_collect_corners(vehicle))
        low, extent = outline.min(0), np.ptp(outline, axis=0)
        before, after = scene.margins * extent
        self._origin = low - before
        width, height = np.ceil((before + extent + after) / OVERSAMPLING).astype(int).tolist()
        self.size = (width, height)

    def project(self, points: np.ndarray) -> np.ndarray:
        camera_points = (points - self.position) @ self._axes
        return self._focal_length * camera_points[:, :2] / camera_points[:, 2:] - self._origin

    def project_polygon(self, points: np.ndarray) -> list[float]:
        return self.project(points).ravel().tolist()


def render_vehicle(vehicle: Solid, rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """Return an RGB image of `vehicle` in a scene sampled from `rng`, and a mask with each pixel's view (0: ground)."""
    scene = sample_scene(rng)
    camera, sun, is_night = Camera(vehicle, scene), scene.sun, scene.is_night
    exposure = rng.uniform(0.22, 0.34) if is_night else rng.uniform(0.85, 1.2)
    light = exposure * rng.uniform(0.94, 1.06, 3)

    image = _render_ground(vehicle, camera, sun, light, rng)
    mask = Image.new("L", image.size)
    canvas, mask_canvas = ImageDraw.Draw(image), ImageDraw.Draw(mask)
    for solid in _iterate_far_to_near(vehicle, camera.position):
        for view, corners in solid.faces.items():
            normal = np.cross(corners[1] - corners[0], corners[3] - corners[0])
            if normal @ (camera.position - corners[0]) <= 0:
                continue
            shade = light * (0.62 + 0.42 * max(0, normal @ sun / np.linalg.norm(normal)))
            decals = [(points, color) for face, points, color in solid.decals if face == view]
            for points, color in [(corners, solid.color), *decals]:
                polygon = camera.project_polygon(points)
                canvas.polygon(polygon, color if is_night and color in LAMPS else _shade_color(color, shade))
                mask_canvas.polygon(polygon, view)

    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.2))).reduce(OVERSAMPLING)
    noise = rng.normal(0, 4 if is_night else 2, (image.height, image.width, 3))
    noisy = Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
    return noisy, mask.resize(camera.size, Image.Resampling.NEAREST)


def _render_ground(
    vehicle: Solid, camera: Camera, sun: np.ndarray, light: np.ndarray, rng: np.random.Generator
) -> Image.Image:
    ground_index = rng.integers(len(GROUND_COLORS))
    patches = (
        light
        * GROUND_COLORS[ground_index]
        * rng.normal(1, 0.035 if ground_index < PAVED_GROUND_COUNT else 0.1, (12, 12, 1))
    )
    size = (camera.size[0] * OVERSAMPLING, camera.size[1] * OVERSAMPLING)
    image = Image.fromarray(patches.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    if ground_index < PAVED_GROUND_COUNT:
        for side in (-1, 1):
            y, start, end = side * rng.uniform(1.4, 2.4), rng.uniform(-7, 0), rng.uniform(0, 7)
            line = np.array([(start, y, 0), (end, y, 0), (end, y + 0.14, 0), (start, y + 0.14, 0)])
            canvas.polygon(camera.project_polygon(line), _shade_color((225, 222, 205), light))
    shadow = _shade_color(GROUND_COLORS[ground_index], 0.6 * light)
    for solid in _iterate_far_to_near(vehicle, camera.position):
        for corners in solid.faces.values():
            canvas.polygon(camera.project_polygon(corners - np.outer(corners[:, 2] / sun[2], sun)), shadow)
    return image


def _iterate_far_to_near(solid: Solid, camera_position: np.ndarray) -> Iterator[Solid]:
    """Yield solids in painter's order. The camera is above the vehicle, so a solid never occludes its children."""
    yield solid
    for child in sorted(solid.children, key=lambda part: -abs(part.get_point(FRONT, 0, 0)[0] - camera_position[0])):
        yield from _iterate_far_to_near(child, camera_position)


def _collect_corners(solid: Solid) -> np.ndarray:
    return np.concatenate([*solid.faces.values(), *map(_collect_corners, solid.children)])


def _compute_direction(azimuth: float, elevation: float) -> np.ndarray:
    return np.array([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)])


def _shade_color(color: tuple[int, ...], light: np.ndarray) -> tuple[int, ...]:
    return tuple(min(255, int(value)) for value in light * color)
