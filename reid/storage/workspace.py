"""The directory or S3 URI that holds datasets and results. Only this module knows its top-level layout."""

import os

from reid.storage.paths import StoragePath
from reid.storage.records import Record

DEFAULT_WORKSPACE = "reid-workspace"


class Workspace(StoragePath):
    """The root of a workspace. docs/formats.md describes the content of each directory."""

    @property
    def marker_file(self) -> StoragePath:
        return self / "workspace.json"

    @property
    def datasets_directory(self) -> StoragePath:
        return self / "datasets"

    @property
    def derived_directory(self) -> StoragePath:
        return self / "derived"

    @property
    def parsers_directory(self) -> StoragePath:
        return self / "parsers"

    @property
    def weights_directory(self) -> StoragePath:
        return self / "weights"

    @property
    def weathers_directory(self) -> StoragePath:
        return self / "weathers"

    @property
    def trials_directory(self) -> StoragePath:
        return self / "trials"

    @property
    def sweeps_directory(self) -> StoragePath:
        return self / "sweeps"

    @property
    def scratch_directory(self) -> StoragePath:
        return self / "scratch"

    @property
    def mlflow_owner_file(self) -> StoragePath:
        return self / "mlflow-owner.json"

    def get_dataset_record_file(self, name: str) -> StoragePath:
        return self.datasets_directory / f"{name}.json"

    def get_sweep_directory(self, name: str) -> StoragePath:
        return self.sweeps_directory / name

    def get_sweep_record_file(self, name: str) -> StoragePath:
        return self.get_sweep_directory(name) / "sweep.json"

    def get_results_file(self, sweep_name: str) -> StoragePath:
        return self.get_sweep_directory(sweep_name) / "results.csv"

    def get_proposals_file(self, sweep_name: str, key: str) -> StoragePath:
        return self.get_sweep_directory(sweep_name) / f"proposals-{key}.json"

    def get_report_directory(self, sweep_name: str) -> StoragePath:
        return self.get_sweep_directory(sweep_name) / "report"

    def get_launch_record_file(self, sweep_name: str) -> StoragePath:
        return self.get_sweep_directory(sweep_name) / "launch.json"

    def get_launch_source_directory(self, sweep_name: str, method_version: str) -> StoragePath:
        return self.get_sweep_directory(sweep_name) / "sources" / method_version

    def get_relative_path(self, path: StoragePath) -> str:
        """Return `path` relative to the root, which is how records refer to files."""
        return path.path.removeprefix(f"{self.path}/")

    def is_initialized(self) -> bool:
        return self.marker_file.exists()

    def ensure_initialized(self) -> None:
        if not self.is_initialized():
            Record().save(self.marker_file)


def open_workspace(path: str | os.PathLike[str] | None) -> Workspace:
    """Open `path`, or else $REID_WORKSPACE or the default. Raises `UserError` if a newer release wrote it."""
    workspace = Workspace.from_uri(str(path or os.environ.get("REID_WORKSPACE") or DEFAULT_WORKSPACE))
    Record.load(workspace.marker_file)
    return workspace
