"""Logs a sweep's report to the summary run of its experiment."""

import shutil

from reid.storage.workspace import Workspace
from reid.tracking.artifacts import write_files
from reid.tracking.database import find_summary_run_id
from reid.tracking.store import format_mlflow_error, get_database_file, get_run_artifact_directory, get_server_uri
from reid.utils.logging import get_logger

logger = get_logger(__name__)

REPORT_DIRECTORY = "report"


def log_report(workspace: Workspace, sweep_name: str, files: dict[str, bytes]) -> None:
    """Replace the report in MLflow with `files`. A failure is only a warning, since the workspace has the report."""
    try:
        database_file = get_database_file(workspace)
        is_embedded = not get_server_uri() and database_file.exists()
        if is_embedded and (run_id := find_summary_run_id(database_file, sweep_name)):
            # Importing MLflow and opening its store would take as long as building the report.
            directory = get_run_artifact_directory(workspace, run_id) / REPORT_DIRECTORY
            shutil.rmtree(directory, ignore_errors=True)
            write_files(directory, files)
        else:
            from reid.tracking.experiment import Experiment

            artifacts = {f"{REPORT_DIRECTORY}/{path}": content for path, content in files.items()}
            Experiment(workspace, sweep_name).log_summary_files(artifacts, REPORT_DIRECTORY)
    except Exception as error:
        logger.warning(f"The report was not logged to MLflow ({format_mlflow_error(error, workspace)}).")
