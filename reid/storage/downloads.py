"""Pretrained weights, downloaded once. A file that is already available causes no network request."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from reid.errors import UserError, get_first_line
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.utils.logging import get_logger
from reid.utils.worker_context import get_worker_context

logger = get_logger(__name__)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


class Download(ABC):
    """A file that is looked for in the workspace, then in this machine's cache, and only then downloaded."""

    @property
    @abstractmethod
    def stored_name(self) -> str:
        """Its path within the workspace's weights directory."""

    @abstractmethod
    def find_cached(self) -> Path | None: ...

    @abstractmethod
    def _download_file(self) -> Path: ...

    def find_stored(self, workspace: Workspace) -> StoragePath | None:
        file = workspace.weights_directory / self.stored_name
        return file if file.exists() else None

    def is_available(self, workspace: Workspace) -> bool:
        """Return whether `fetch` needs no network on this machine."""
        return bool(self.find_stored(workspace) or self.find_cached())

    def store(self, workspace: Workspace) -> None:
        """Copy the file into `workspace`, for nodes that have no internet access."""
        if not self.find_stored(workspace):
            (workspace.weights_directory / self.stored_name).write_bytes(self.fetch().read_bytes())

    def fetch(self) -> Path:
        """Return a local path of the file. The workspace is that of the current `WorkerContext`."""
        workspace = get_worker_context().workspace
        if workspace and (file := self.find_stored(workspace)):
            return file.get_local_path()
        if path := self.find_cached():
            return path
        logger.info(f"Downloading {self}")
        try:
            return self._download_file()
        except Exception as error:  # Each HTTP client has its own exception types.
            raise UserError(
                f"Could not download {self} ({get_first_line(error)}). Check the network. For a method's weights, you "
                "can also get the file elsewhere and set `pretrained` to its path."
            ) from None


@dataclass(frozen=True)
class HubFile(Download):
    repository: str
    filename: str

    def __str__(self) -> str:
        return f"{self.repository}/{self.filename} from Hugging Face"

    @property
    def stored_name(self) -> str:
        return f"{self.repository}/{self.filename}"

    def find_cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repository, self.filename)
        return Path(path) if isinstance(path, str) else None

    def _download_file(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.repository, self.filename))


@dataclass(frozen=True)
class UrlFile(Download):
    url: str
    sha256_prefix: str

    def __str__(self) -> str:
        return self.url

    @property
    def stored_name(self) -> str:
        return self.url.rpartition("/")[2]

    def find_cached(self) -> Path | None:
        path = self._get_cache_path()
        return path if path.is_file() else None

    def _download_file(self) -> Path:
        import torch.hub

        path = self._get_cache_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(self.url, str(path), self.sha256_prefix, progress=False)
        return path

    def _get_cache_path(self) -> Path:
        import torch.hub

        return Path(torch.hub.get_dir(), "checkpoints", self.stored_name)
