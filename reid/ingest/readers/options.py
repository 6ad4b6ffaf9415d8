"""The options of `reid data import` that readers interpret."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

from reid.errors import UserError

DEFAULT_FRAME_STRIDE = 5
DEFAULT_MIN_BOX_SIZE = 12
DEFAULT_MIN_FRAME_GAP = 30


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """Each field is the command-line option of the same name. None or empty means that it was not given."""

    encoding: str = "utf-8"
    root: Path | None = None
    column: Mapping[str, str] = field(default_factory=dict)  # Role -> header. "" means that no column has the role.
    identity_scope: str | None = None  # "global" or "sequence".
    classes: tuple[str, ...] = ()
    frame_stride: int | None = None
    min_box_size: int | None = None
    max_box_size: int | None = None
    min_frame_gap: int | None = None
    first_frame: int | None = None

    def validate_only(self, supported: Collection[str], source_description: str) -> None:
        """Raise `UserError` if an option outside `supported` was given, since it would have no effect."""
        defaults = ReaderOptions()
        if unsupported := [
            "--" + option.name.replace("_", "-")
            for option in fields(self)
            if option.name not in (*supported, "encoding")
            and getattr(self, option.name) != getattr(defaults, option.name)
        ]:
            raise UserError(f"{' and '.join(unsupported)} cannot be used with {source_description}.")

    def get_min_frame_gap(self) -> int:
        """Return the gap of the "frame" exclusion rule. It is at least 1, because a box never matches itself."""
        return DEFAULT_MIN_FRAME_GAP if self.min_frame_gap is None else max(1, self.min_frame_gap)
