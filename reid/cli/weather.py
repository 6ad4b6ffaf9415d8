from pathlib import Path
from typing import Annotated, Literal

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
)

app = typer.Typer(help="Apply weather to images.", no_args_is_help=True)

DEFAULT_PREVIEW_FILE = Path("weather-preview.png")

Depth = Annotated[Literal["dpt", "ground"], typer.Option(help="dpt is the published protocol; ground needs no model.")]
Illumination = Annotated[Literal["luminance", "lime"], typer.Option(help="luminance is the published generator's.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The weather seed.")]


@app.command()
def apply(
    source: Annotated[Path, typer.Argument(help="A directory of images, searched recursively.")],
    destination: Annotated[Path, typer.Argument(help="The output directory. Each image becomes a .jpg.")],
    weather: Annotated[str, typer.Option(help="fog, rain, snow, night, motion or a .py file; :1 to :5 is a severity.")],
    depth: Depth = "dpt",
    illumination: Illumination = "luminance",
    seed: Seed = 0,
    overwrite: Overwrite = False,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Write weathered copies of a directory of images."""
    from reid.inference.weather_files import apply_weather_to_directory
    from reid.runtime.device import Device
    from reid.weather.conditions import WeatherCondition

    open_workspace(workspace)
    condition = WeatherCondition.parse(weather, depth, seed, illumination)
    image_count = apply_weather_to_directory(source, destination, condition, Device.select(device), overwrite)
    if as_json:
        print_json({"images": image_count, "destination": str(destination), "condition": condition.key})
    else:
        print(f"Wrote {image_count:,} images in {condition.weather} to {destination}")


@app.command()
def preview(
    source: Annotated[str, typer.Argument(help="An image, a directory of images, or a dataset's name.")] = "synthetic",
    out: Annotated[Path, typer.Option(help="The image file to write.")] = DEFAULT_PREVIEW_FILE,
    overwrite: Overwrite = False,
    weather: Annotated[
        list[str] | None,
        typer.Option(help="A name or a .py file. Repeat for more columns. Default: all built-in weathers."),
    ] = None,
    images: Annotated[int, typer.Option(min=1, max=64, help="The number of rows.")] = 6,
    depth: Depth = "dpt",
    illumination: Illumination = "luminance",
    seed: Seed = 0,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Render a contact sheet of sample images, clean and in each weather."""
    from reid.data.images import encode_for_filename
    from reid.inference.weather_files import render_weather_preview
    from reid.ingest.image_files import sample_images
    from reid.runtime.device import Device
    from reid.weather.conditions import WeatherCondition
    from reid.weather.registry import WEATHERS

    output_file = resolve_image_output(out, overwrite or out == DEFAULT_PREVIEW_FILE)
    conditions = [WeatherCondition.parse(name, depth, seed, illumination) for name in weather or WEATHERS]
    sheet = render_weather_preview(
        sample_images(open_workspace(workspace), source, images, out), conditions, Device.select(device)
    )
    output_file.write_bytes(encode_for_filename(out.name, sheet))
    if as_json:
        print_json({"sheet": str(out)})
    else:
        print(f"Wrote {out}")
