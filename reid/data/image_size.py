"""The size of a network's input."""

type ImageSize = int | tuple[int, int]  # The side of a square, or (height, width).


def to_image_shape(size: ImageSize) -> tuple[int, int]:
    """Return `size` as `(height, width)`."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])
