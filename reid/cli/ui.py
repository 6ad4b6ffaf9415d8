"""The `ui` command."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from reid.cli.common import DEFAULT_WORKSPACE, WorkspaceOption, open_workspace
from reid.errors import UserError
from reid.utils.logging import get_logger

if TYPE_CHECKING:
    from reid.storage.workspace import Workspace
    from reid.sweep_results.sweep_record import SweepRecord

logger = get_logger(__name__)

app = typer.Typer()


@app.command("ui")
def serve_ui(
    name: Annotated[
        str | None, typer.Argument(metavar="[SWEEP]", help="A sweep's name or file. Default: the last one launched.")
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Serve the MLflow UI on loopback, and print a link to a sweep's comparison."""
    from reid.sweep_results.sweep_record import open_sweep
    from reid.tracking import server
    from reid.tracking.store import get_server_uri, strip_credentials

    root = open_workspace(workspace)
    record = open_sweep(root, name) if name else _open_last_sweep(root)
    if uri := get_server_uri():
        if not uri.startswith(("http://", "https://")):
            raise UserError(
                f"MLFLOW_TRACKING_URI is set, so the runs are in {strip_credentials(uri)}. Open its own UI."
            )
        _print_links(server.build_links(root, record, strip_credentials(uri)))
        return
    with suppress(KeyboardInterrupt), server.run_server(root, port) as process:
        logger.info(f"Starting MLflow for the sweep '{record.name}'. Ctrl-C stops it.")
        links = server.build_links(root, record, f"http://{server.HOST}:{port}")
        server.wait_until_listening(process, port)
        _print_links(links)
        server.wait_for_exit(process, port)


def _open_last_sweep(workspace: "Workspace") -> "SweepRecord":
    from reid.sweep_results.sweep_record import list_sweeps

    def get_launch_time(record: "SweepRecord") -> int:
        return workspace.filesystem.get_file_info(workspace.get_sweep_record_file(record.name).path).mtime_ns

    if not (records := list_sweeps(workspace)):
        raise UserError(f"No sweep has been launched in {workspace}. Run `reid sweep` first.")
    return max(records, key=get_launch_time)


def _print_links(links: dict[str, str]) -> None:
    print("\n".join(f"{title}: {url}" for title, url in links.items()), flush=True)
