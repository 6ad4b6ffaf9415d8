"""The command-line interface. Commands import large libraries lazily, so that `--help` is fast."""

import errno
import sys
from typing import Annotated

import typer

from reid import __version__
from reid.cli import bench, data, inference, machine, report, status, sweep, trial, ui, views, weather
from reid.errors import UserError
from reid.utils.concurrency import raise_gc_threshold
from reid.utils.logging import get_logger
from reid.utils.paths import validate_utf8_path
from reid.utils.worker_context import use_worker_context

logger = get_logger(__name__)

app = typer.Typer(
    help="Which vehicle re-identification method holds up in bad weather, and how sure are we?",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(data.app, name="data")
app.add_typer(weather.app, name="weather")
app.add_typer(views.app, name="views")
for commands in (sweep.app, status.app, ui.app, report.app, trial.app, inference.app, machine.app, bench.app):
    app.add_typer(commands)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"reid {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None: ...


def _validate_arguments() -> None:
    for argument in sys.argv[1:]:
        validate_utf8_path(argument)


def main() -> None:
    raise_gc_threshold()
    try:
        _validate_arguments()
        with use_worker_context():
            app(prog_name="reid")
    except (UserError, OSError) as error:
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        logger.error(
            f"{error}. Free some space, and run the command again to continue." if is_disk_full else str(error)
        )
        sys.exit(2)
