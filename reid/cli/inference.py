"""`reid embed`, `reid search` and `reid export`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reid.cli.common import (
    DEFAULT_WORKSPACE,
    Assignments,
    DeviceName,
    Json,
    ModelMethod,
    ModelName,
    Overwrite,
    WorkspaceOption,
    print_json,
    resolve_image_output,
    resolve_output_file,
)
from reid.errors import UserError
from reid.utils.logging import get_logger

if TYPE_CHECKING:
    from reid.inference.search import Matches

logger = get_logger(__name__)

app = typer.Typer()


@app.command()
def embed(
    name: ModelName,
    images: Annotated[Path, typer.Argument(help="A directory of images, searched recursively, or one image.")],
    out: Annotated[Path, typer.Option(help="The Parquet file to write.")] = Path("embeddings.parquet"),
    overwrite: Overwrite = False,
    method: ModelMethod = None,
    assignments: Assignments = None,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Write each image's path and embedding to a Parquet file."""
    from reid.api import load_model
    from reid.inference.embedding_files import list_image_paths, write_embeddings
    from reid.utils.config import parse_assignments

    file = resolve_output_file(out, overwrite, ".parquet")
    model = load_model(name, workspace, method=method, device=device, settings=parse_assignments(assignments or []))
    paths = list_image_paths(images)
    write_embeddings(model, paths, file)
    if as_json:
        print_json({"images": len(paths), "file": str(out)})
    else:
        print(f"Wrote {len(paths):,} embeddings to {out}")


@app.command()
def search(
    name: ModelName,
    query: Annotated[Path, typer.Argument(help="An image, a directory of images, or a file from `reid embed`.")],
    gallery: Annotated[Path, typer.Option(help="A directory of images, or a file from `reid embed`.")],
    top: Annotated[int, typer.Option(min=1, help="The number of matches for each query.")] = 5,
    far: Annotated[float | None, typer.Option(help="Keep matches within this false-accept rate, such as 0.01.")] = None,
    weather: Annotated[str | None, typer.Option(help="Calibrate --far in this weather. Default: as trained.")] = None,
    max_distance: Annotated[float | None, typer.Option(help="Keep matches below this distance.")] = None,
    exclude_self: Annotated[bool, typer.Option("--exclude-self", help="Never match a file with itself.")] = False,
    draw: Annotated[Path | None, typer.Option(help="Also draw the first queries' matches, as .png or .jpg.")] = None,
    overwrite: Overwrite = False,
    method: ModelMethod = None,
    assignments: Assignments = None,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Find each query's nearest gallery images."""
    from reid.api import calibrate, load_model
    from reid.data.images import encode_for_filename
    from reid.inference.embedding_files import open_embeddings
    from reid.inference.file_search import render_match_sheet, search_files
    from reid.utils.config import parse_assignments

    if far is not None and max_distance is not None:
        raise UserError("--far and --max-distance both set the threshold. Give only one.")
    if weather and far is None:
        raise UserError("--weather applies only to the calibration of --far. Add --far, such as --far 0.01.")
    if max_distance is not None and not math.isfinite(max_distance):
        raise UserError(f"--max-distance must be a finite number, but is {max_distance}.")
    sheet_file = resolve_image_output(draw, overwrite) if draw else None
    if draw and any(draw.resolve().is_relative_to(source.resolve()) for source in (query, gallery)):
        raise UserError(f"--draw {draw} is among the images that are searched. Choose another path.")
    model = load_model(name, workspace, method=method, device=device, settings=parse_assignments(assignments or []))
    if far is not None:
        max_distance, true_accept_rate = calibrate(model, far, workspace, weather=weather)
        logger.info(
            f"Threshold {max_distance:.4f}: on validation identities it accepts {true_accept_rate:.1f}% of true pairs "
            f"and at most {100 * far:g}% of false pairs."
        )
    query_source, gallery_source = open_embeddings(model, query), open_embeddings(model, gallery)
    matches = search_files(model, query_source, gallery_source, top, max_distance, exclude_self)
    results = _list_matches(query_source.paths, gallery_source.paths, matches)
    if as_json:
        print_json({"queries": results, "threshold": max_distance})
    else:
        _print_matches(results)
    if sheet_file:
        sheet = render_match_sheet(query_source, gallery_source, matches)
        sheet_file.write_bytes(encode_for_filename(sheet_file.name, sheet))


def _list_matches(query_paths: list[str], gallery_paths: list[str], matches: "Matches") -> list[dict[str, Any]]:
    results = []
    for query_path, positions, distances in zip(query_paths, *matches, strict=True):
        pairs = zip(positions.tolist(), distances.tolist(), strict=True)
        accepted = [{"path": gallery_paths[index], "distance": distance} for index, distance in pairs if index >= 0]
        results.append({"query": query_path, "matches": accepted})
    return results


def _print_matches(results: list[dict[str, Any]]) -> None:
    """Print a small table for each query. `print_table` takes 2 ms for each, which adds up to minutes."""
    for result in results:
        width = max((len(match["path"]) for match in result["matches"]), default=0)
        rows = [
            f"{rank:<4}  {match['path']:<{width}}  {max(0, match['distance']):8.4f}"
            for rank, match in enumerate(result["matches"], 1)
        ]
        table = [f"rank  {'image':<{width}}  distance", *rows] if rows else ["No match"]
        print("\n".join([result["query"], *table, ""]))


@app.command()
def export(
    name: ModelName,
    out: Annotated[Path, typer.Option(help="The file to write. The model card is written beside it.")] = Path(
        "model.onnx"
    ),
    overwrite: Overwrite = False,
    method: ModelMethod = None,
    assignments: Assignments = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, with its preprocessing inside, and check it against PyTorch."""
    from reid.api import load_model
    from reid.inference.export import export_onnx, get_card_path
    from reid.utils.config import parse_assignments

    card_file = get_card_path(out)
    for file in (out, card_file):
        resolve_output_file(file, overwrite)
    model = load_model(name, workspace, method=method, device="cpu", settings=parse_assignments(assignments or []))
    error = export_onnx(model, out)
    if as_json:
        print_json({"onnx": str(out), "card": str(card_file), "error": error})
    else:
        print(f"Wrote {out} and {card_file}. onnxruntime agrees with PyTorch to {error:.1g}.")
