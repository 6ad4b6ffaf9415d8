"""3D vehicle models, built from frustums with decals. Units are meters; x points forward, y left and z up."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from reid.data.masks import BACK, FRONT, LEFT, RIGHT, TOP

SIDES = (LEFT, RIGHT)

type Color = tuple[int, int, int]
type Span = tuple[float, float]

BODY_COLORS = [(232, 232, 228), (168, 172, 178), (74, 77, 84), (168, 36, 34), (38, 72, 146)]
MARKING_COLORS = [
    (240, 200, 40),
    (236, 120, 30),
    (40, 140, 80),
    (30, 30, 32),
    (245, 245, 245),
    (60, 150, 210),
    (150, 100, 60),
]
GLASS, TIRE, HUB, TRIM = (30, 42, 56), (18, 18, 18), (150, 150, 155), (58, 58, 60)
HEADLAMP, TAIL_LAMP = (255, 248, 215), (220, 24, 20)
LAMPS = (HEADLAMP, TAIL_LAMP)


@dataclass
class Solid:
    """A rectangular frustum, with the decals on its faces and the child solids on its top face."""

    faces: dict[int, np.ndarray]  # View -> (4, 3) corners, counterclockwise from outside, the lower two first.
    color: Color
    decals: list[tuple[int, np.ndarray, Color]] = field(default_factory=list)
    children: list["Solid"] = field(default_factory=list)  # Do not overlap along x.

    def get_point(self, view: int, across: float, up: float) -> np.ndarray:
        """Return the 3D point at face coordinates (`across`, `up`) in [0, 1]. On TOP, `up` runs from front to back."""
        a, b, c, d = self.faces[view]
        return (1 - up) * (a + across * (b - a)) + up * (d + across * (c - d))

    def add_decal(self, views: tuple[int, ...], across: Span, up: Span, color: Color) -> None:
        for view in views:
            corners = [self.get_point(view, across[i], up[j]) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))]
            self.decals.append((view, np.array(corners), color))

    def add_child(self, along: Span, width: float, height: float, color: Color, rake: Span = (0, 0)) -> "Solid":
        """Add a solid on the fraction `along` of the top face. `rake` insets its top's front and back, in meters."""
        front, back = (self.get_point(TOP, 0.5, fraction) for fraction in along)
        half_width = width * abs(self.faces[TOP][0, 1])
        self.children.append(_build_solid((front[0], back[0]), half_width, (front[2], front[2] + height), color, rake))
        return self.children[-1]


def _build_solid(x: Span, half_width: float, z: Span, color: Color, rake: Span) -> Solid:
    def build_rectangle(front: float, back: float, y: float, height: float) -> np.ndarray:
        return np.array([(front, -y, height), (front, y, height), (back, y, height), (back, -y, height)])

    base = build_rectangle(*x, half_width, z[0])
    top = build_rectangle(x[0] - rake[0], x[1] + rake[1], half_width - 0.2 * max(rake), z[1])
    faces = {
        view: np.array([base[i], base[(i + 1) % 4], top[(i + 1) % 4], top[i]])
        for i, view in enumerate((FRONT, LEFT, BACK, RIGHT))
    }
    return Solid(faces | {TOP: top}, color)


# Name -> (length, width, body height, cabin span as fractions of the length, cabin height, cabin rake)
MODELS = {
    "sedan": (4.6, 1.8, 0.62, (0.24, 0.84), 0.52, (0.7, 0.55)),
    "hatchback": (4.0, 1.75, 0.64, (0.22, 0.99), 0.56, (0.65, 0.35)),
    "van": (5.0, 1.95, 0.85, (0.12, 1.0), 0.8, (0.6, 0.06)),
    "pickup": (5.3, 1.9, 0.75, (0.2, 0.58), 0.6, (0.5, 0.12)),
    "truck": (6.4, 2.2, 0.85, (0.0, 0.27), 1.0, (0.25, 0.02)),
}


def sample_model(rng: np.random.Generator) -> str:
    """Return a key of MODELS. This is the first value that `build_vehicle` samples from `rng`."""
    return list(MODELS)[rng.integers(len(MODELS))]


def build_vehicle(rng: np.random.Generator) -> Solid:
    """Sample a vehicle. There are few models and body colors, so most identities differ only in small markings."""

    def sample_marking_color() -> Color:
        return MARKING_COLORS[rng.integers(len(MARKING_COLORS))]

    model = sample_model(rng)
    length, width, height, cabin_span, cabin_height, rake = MODELS[model]
    body_color = BODY_COLORS[rng.integers(len(BODY_COLORS))]
    body = _build_solid((length / 2, -length / 2), width / 2, (0.28, 0.28 + height), body_color, (0.12, 0.06))
    cabin = body.add_child(cabin_span, 0.97, cabin_height, body_color, rake)

    if rng.random() < 0.5:
        low = rng.uniform(0.45, 0.7)
        body.add_decal(SIDES, (0.02, 0.98), (low, low + rng.uniform(0.12, 0.28)), sample_marking_color())
    if rng.random() < 0.3:
        start = rng.uniform(0.3, 0.5)
        body.add_decal(SIDES, (start, start + 0.18), (0.15, 0.9), sample_marking_color())
    if rng.random() < 0.35:
        color, stripes = sample_marking_color(), [[(0.4, 0.6)], [(0.28, 0.42), (0.58, 0.72)]][rng.integers(2)]
        for part in (body, cabin):
            for across in stripes:
                part.add_decal((TOP,), across, (0, 1), color)
    _add_roof_fitting(cabin, rng.integers(5), sample_marking_color())
    if model in ("pickup", "truck"):
        start = cabin_span[1] + 0.03
        body.add_decal((TOP,), (0.07, 0.93), (start, 0.98), TRIM)
        edges = np.linspace(start, 0.98, rng.integers(2, 5))
        for front, back in pairwise(edges):
            if rng.random() < 0.75:
                body.add_child(
                    (front + 0.01, back - 0.01), rng.uniform(0.5, 0.85), rng.uniform(0.25, 1.0), sample_marking_color()
                )
    _add_common_parts(body, cabin)
    return body


def _add_roof_fitting(cabin: Solid, fitting: np.integer, color: Color) -> None:
    if fitting == 1:  # sunroof
        cabin.add_decal((TOP,), (0.2, 0.8), (0.12, 0.45), GLASS)
    elif fitting == 2:  # sign
        cabin.add_child((0.25, 0.42), 0.5, 0.18, color)
    elif fitting == 3:  # luggage box
        cabin.add_child((0.12, 0.88), 0.55, 0.26, color, (0.2, 0.08))
    elif fitting == 4:  # rack
        for start in (0.15, 0.47, 0.79):
            cabin.add_child((start, start + 0.07), 0.95, 0.07, color)


def _add_common_parts(body: Solid, cabin: Solid) -> None:
    cabin.add_decal((FRONT, BACK), (0.07, 0.93), (0.18, 0.9), GLASS)
    for across in ((0.07, 0.48), (0.52, 0.93)):
        cabin.add_decal(SIDES, across, (0.2, 0.86), GLASS)
    body.add_decal((FRONT, BACK), (0, 1), (0, 0.24), TRIM)
    body.add_decal((FRONT,), (0.3, 0.7), (0.45, 0.8), TIRE)
    body.add_decal((BACK,), (0.38, 0.62), (0.35, 0.58), MARKING_COLORS[4])
    for across in ((0.04, 0.24), (0.76, 0.96)):
        body.add_decal((FRONT,), across, (0.52, 0.85), HEADLAMP)
        body.add_decal((BACK,), across, (0.55, 0.85), TAIL_LAMP)
    angles = np.linspace(0, 2 * np.pi, 14, endpoint=False)
    circle = np.stack([np.cos(angles), 0 * angles, np.sin(angles)], axis=1)
    for view in SIDES:
        for along in (0.19, 0.81):
            axle = body.get_point(view, along, 0) + np.array([0, 0, 0.08])
            body.decals += [(view, axle + 0.37 * circle, TIRE), (view, axle + 0.19 * circle, HUB)]
