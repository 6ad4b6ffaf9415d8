from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from reid.cli.common import (
    DEFAULT_WORKSPACE,
    DeviceName,
    Json,
    Overwrite,
    WorkspaceOption,
    open_workspace,
    print_json,
    resolve_image_output,
    resolve_output_file,
)
from reid.errors import UserError

if TYPE_CHECKING:
    from reid.storage.workspace import Workspace
    from reid.view_parsing.labels import LabeledImage

app = typer.Typer(help="Train and inspect the view parser that tvrvi needs.", no_args_is_help=True)

ImageRoot = Annotated[
    Path | None, typer.Option("--images", help="The root of PVEN's image names. Default: the directory of poly.json.")
]
ClassNames = Annotated[str, typer.Option(help="The view of each PVEN class, starting from class 1.")]
DEFAULT_PREVIEW_FILE = Path("views-preview.png")
PVEN_CLASSES = "front,back,roof,side"


def _load_examples(
    workspace: "Workspace", source: str, images: Path | None, classes: str
) -> tuple[list["LabeledImage"], list["LabeledImage"]]:
    from reid.data.dataset import SYNTHETIC
    from reid.ingest.synthetic import open_dataset
    from reid.view_parsing.labels import load_dataset_examples, load_file_examples

    if Path(source).exists():
        return load_file_examples(Path(source), images, classes.split(","))
    if source.startswith(SYNTHETIC) and (dataset := open_dataset(workspace, source)).label == SYNTHETIC:
        return load_dataset_examples(dataset)
    raise UserError(
        f"'{source}' has no view labels. Pass a directory of Labelme files, PVEN's poly.json, or synthetic."
    )


@app.command()
def train(
    source: Annotated[str, typer.Argument(help="A directory of Labelme files, PVEN's poly.json, or synthetic.")],
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("parser.safetensors"),
    width: Annotated[int, typer.Option(help="Channels of the first level. Try 16 on a CPU.")] = 64,
    size: Annotated[int, typer.Option(help="The input size in pixels. Try 64 on a CPU.")] = 224,
    epochs: int = 64,
    lr: float = 1e-4,
    loss: Annotated[Literal["cross-entropy", "mse"], typer.Option(help="mse is the paper's.")] = "cross-entropy",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    images: ImageRoot = None,
    classes: ClassNames = PVEN_CLASSES,
    overwrite: Overwrite = False,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Train a view parser, and score it on held-out vehicles."""
    from reid.models.view_parser import ParserSettings
    from reid.runtime.device import Device
    from reid.view_parsing.source import save_parser
    from reid.view_parsing.training import score_parser, train_parser

    values = {"parser_width": width, "parser_size": size, "parser_epochs": epochs, "parser_lr": lr}
    settings = ParserSettings.parse(values, "Options")
    selected_device, output_file = Device.select(device), resolve_output_file(out, overwrite)
    train_examples, holdout_examples = _load_examples(open_workspace(workspace), source, images, classes)
    for example in holdout_examples:  # Report invalid images before training starts.
        example.load()
    parser = train_parser(train_examples, settings, selected_device, loss, seed)
    scores = score_parser(parser, holdout_examples, selected_device)
    save_parser(parser, scores, output_file)
    if as_json:
        print_json({"parser": str(out), **scores._asdict()})
    else:
        print(
            f"Mean IoU {scores.mean_iou:.1f}, view accuracy {scores.view_accuracy:.1f}, on {scores.images:,} images "
            f"of {len({example.identity for example in holdout_examples}):,} held-out vehicles."
        )
        print(f"Wrote {out}. Use it with the setting `parser: {out}`.")


@app.command()
def preview(
    source: Annotated[str, typer.Argument(help="Labels, as for train. With --parser: any images, or a dataset.")],
    parser: Annotated[Path | None, typer.Option(help="Draw this parser's masks instead of the labels.")] = None,
    out: Annotated[Path, typer.Option(help="The image file to write.")] = DEFAULT_PREVIEW_FILE,
    overwrite: Overwrite = False,
    count: Annotated[int, typer.Option(min=1, max=192, help="The number of images.")] = 12,
    images: ImageRoot = None,
    classes: ClassNames = PVEN_CLASSES,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Overlay view masks on sample images: the labels, or a parser's predictions."""
    from reid.data.images import decode_image, encode_for_filename
    from reid.data.masks import open_mask
    from reid.ingest.image_files import sample_images
    from reid.preprocessing.view_masks import predict_masks, render_mask_overlays
    from reid.runtime.device import Device
    from reid.view_parsing.source import load_parser

    output_file = resolve_image_output(out, overwrite or out == DEFAULT_PREVIEW_FILE)
    workspace_root, selected_device = open_workspace(workspace), Device.select(device)
    if parser:
        encoded = sample_images(workspace_root, source, count, out)
        masks = predict_masks(selected_device.move_module(load_parser(parser)), encoded, len(encoded), selected_device)
        pairs = list(zip(map(decode_image, encoded), masks, strict=True))
    else:
        examples = list(chain.from_iterable(_load_examples(workspace_root, source, images, classes)))
        pairs = [example.load() for example in examples[:: max(1, len(examples) // count)][:count]]
    output_file.write_bytes(
        encode_for_filename(out.name, render_mask_overlays([(image, open_mask(mask)) for image, mask in pairs]))
    )
    if as_json:
        print_json({"sheet": str(out)})
    else:
        print(f"Wrote {out}")
