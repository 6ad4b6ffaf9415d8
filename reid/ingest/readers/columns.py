"""Maps the headers of a user's table to the roles that its columns have in a dataset."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from reid.errors import UserError, format_truncated_list, format_unknown_name

# Role -> groups of normalized headers. An earlier group takes precedence, and two headers in one group are ambiguous.
SPELLINGS = {
    "path": ("path", "filepath imagepath imgpath croppath", "filename file imagename imgname imagefile image img"),
    "identity": ("identity", "vehicleid vehicle vid pid carid identityid globalid", "label", "id"),
    "camera": ("camera", "cameraid cam camid cameraname camerano cameranumber"),
    "track": ("track", "trackid tracklet trackletid trackerid objectid objid targetid instanceid"),
    "sequence": (
        "sequence",
        "sequenceid sequencename seq seqid seqname",
        "video videoid videoname clip clipid flight flightid",
    ),
    "frame": ("frame", "frameid frameno framenum framenumber frameindex frameidx"),
    "split": ("split", "subset set partition phase datasplit splitname"),
    "is_query": ("isquery query",),
    "is_gallery": ("isgallery gallery",),
    "x": ("bbleft bboxleft bboxx bboxx1 bboxxmin boxx", "x x1 xmin left xtl"),
    "y": ("bbtop bboxtop bboxy bboxy1 bboxymin boxy", "y y1 ymin top ytl"),
    "x2": ("bboxx2 bboxxmax bboxright", "x2 xmax right xbr"),
    "y2": ("bboxy2 bboxymax bboxbottom", "y2 ymax bottom ybr"),
    "width": ("bbwidth bboxwidth bboxw boxwidth boxw", "width w"),
    "height": ("bbheight bboxheight bboxh boxheight boxh", "height h"),
}
CORNERS = ("x", "y", "x2", "y2")
CORNER_AND_SIZE = ("x", "y", "width", "height")
_ROLE_SYNONYMS = {"x1": "x", "y1": "y", "w": "width", "h": "height"}

# Keeping such a column as a mere attribute could change the scores, so the user must say what it is.
_SIMILAR_HEADERS = {
    "camera": r"(cam|camera|camara|camrea|drone|uav|sensor)s?(id|idx|index|no|num|number|name)?",
    "track": r"(track|tracklet|tracking|trajectory)s?(id|idx|index|no|num|number)?|tid",
    "sequence": r"(sequence|seq|video|clip|flight)s?(idx|index|no|num|number|name)",
    "split": r"(data)?(split|spilt|subset|set|partition|phase|role|usage|fold)s?(name)?|is(train|test|val|probe)",
    "x": r"b?box.*|c[xy]|[xy]c(ent(er|re))?|cent(er|re)[xy]",
}


def normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())


def is_spelling_of(role: str, header: str) -> bool:
    return normalize_header(header) in " ".join(SPELLINGS[role]).split()


def parse_column_options(assignments: Iterable[str]) -> dict[str, str]:
    """Return role -> header for the values of `--column`, each of the form ROLE=HEADER."""
    overrides: dict[str, str] = {}
    for assignment in assignments:
        role, separator, header = (part.strip() for part in assignment.partition("="))
        role = _ROLE_SYNONYMS.get(role.lower(), role.lower())
        if not separator:
            raise UserError(f"Write --column {assignment} as ROLE=HEADER, such as --column identity=vehicle_id.")
        if role not in SPELLINGS:
            raise UserError(f"--column {assignment}: {format_unknown_name('role', role, SPELLINGS)}")
        if overrides.setdefault(role, header) != header:
            raise UserError(f"--column gives {role} twice, as '{overrides[role]}' and as '{header}'.")
    return overrides


@dataclass
class ColumnMapping:
    headers: list[str]
    indices: dict[str, int] = field(default_factory=dict)  # Role -> column index.
    problems: list[str] = field(default_factory=list)

    @property
    def box_roles(self) -> tuple[str, ...]:
        """CORNERS or CORNER_AND_SIZE, or () if the table has no complete box."""
        return next((roles for roles in (CORNERS, CORNER_AND_SIZE) if set(roles) <= self.indices.keys()), ())

    def get_header(self, role: str) -> str:
        return self.headers[self.indices[role]]

    def list_attribute_columns(self, including: Sequence[str] = ()) -> dict[str, int]:
        """Return lowercase name -> index for the named columns that have no role, or one of the roles `including`."""
        used = {index for role, index in self.indices.items() if role not in including}
        columns: dict[str, int] = {}
        for index, header in enumerate(self.headers):
            name = " ".join(header.lower().split())
            if name and index not in used and not re.fullmatch(r"unnamed: \d+", name):  # The index of a DataFrame.
                columns[f"{name}_{index + 1}" if name in columns else name] = index
        return columns

    def format_roles(self) -> str:
        pairs = (f"{role} = {self.get_header(role)}" for role in SPELLINGS if role in self.indices)
        return f"Columns: {', '.join(pairs)}."


def map_columns(headers: Sequence[str], overrides: Mapping[str, str]) -> ColumnMapping:
    """Assign roles to `headers` by `overrides` (see `ReaderOptions.column`), then by SPELLINGS."""
    mapping = ColumnMapping(list(headers))
    normalized = list(map(normalize_header, headers))
    candidates: dict[str, list[int]] = {}
    for role, header in overrides.items():
        if header:
            candidates[role] = [index for index, name in enumerate(normalized) if name == normalize_header(header)]
            if not candidates[role]:
                message = format_unknown_name("column", header, filter(None, headers))
                mapping.problems.append(f"--column {role}={header}: {message}")
    overridden = {index for indices in candidates.values() for index in indices}
    for role in (role for role in SPELLINGS if role not in overrides):
        for spellings in map(str.split, SPELLINGS[role]):
            if indices := [i for i, name in enumerate(normalized) if name in spellings and i not in overridden]:
                candidates[role] = indices
                break
    # Without a left or top edge, or beside the opposite corner, `width` and `height` are the image's size.
    if not candidates.keys() & {"x", "y"} or candidates.keys() >= {"x2", "y2"}:
        candidates = {
            role: indices
            for role, indices in candidates.items()
            if role not in ("width", "height") or role in overrides
        }
    for role, indices in candidates.items():
        if len(indices) > 1:
            mapping.problems.append(
                f"More than one column could give {role}: {', '.join(headers[index] for index in indices)}. "
                f"Keep one, or choose with --column {role}=HEADER."
            )
        if indices:
            mapping.indices[role] = indices[0]
    _validate_box_columns(mapping, overrides)
    _find_similar_headers(mapping, overrides)
    return mapping


def _validate_box_columns(mapping: ColumnMapping, overrides: Mapping[str, str]) -> None:
    roles = [role for role in dict.fromkeys(CORNERS + CORNER_AND_SIZE) if role in mapping.indices]
    if roles and not mapping.box_roles and overrides.get("x") != "":
        mapping.problems.append(
            "A box needs either the columns x1, y1, x2 and y2, or x, y, width and height, but the table has only "
            f"{format_truncated_list(map(mapping.get_header, roles))}. If they are no box, add `--column x=`."
        )
    if {"x2", "width"} <= set(roles) and overrides.get("width"):
        roles = [role for role in roles if role not in ("x2", "y2")]
        mapping.indices = {role: index for role, index in mapping.indices.items() if role not in ("x2", "y2")}
    for role in set(roles) - set(mapping.box_roles):
        del mapping.indices[role]


def _find_similar_headers(mapping: ColumnMapping, overrides: Mapping[str, str]) -> None:
    open_roles = [role for role in SPELLINGS if role not in mapping.indices and role not in overrides]
    for index in mapping.list_attribute_columns().values():
        header = mapping.headers[index]
        name = normalize_header(header)
        roles = [role for role in open_roles if role in _SIMILAR_HEADERS and re.fullmatch(_SIMILAR_HEADERS[role], name)]
        misspellable = [role for role in ("camera", "track", "sequence", "frame", "split") if role in open_roles]
        roles += difflib.get_close_matches(name, misspellable, cutoff=0.85)
        if roles[:1] == ["x"]:
            mapping.problems.append(
                f"The column '{header}' may give a box, which needs the columns x1, y1, x2 and y2, or x, y, width and "
                "height, from the top left corner. If it does not, add `--column x=`."
            )
        elif roles:
            mapping.problems.append(
                f"If the column '{header}' gives {roles[0]}, add `--column '{roles[0]}={header}'`. If it does not, "
                f"add `--column {roles[0]}=`."
            )
