"""A trainer for any built-in method on a few tiny images."""

import tempfile
from functools import cache

from reid.ingest.synthetic import SyntheticSize, open_synthetic
from reid.storage.workspace import Workspace
from tests.methods.helpers import create_config, create_trainer


@cache
def open_tiny_dataset():
    directory = tempfile.TemporaryDirectory()  # The cache keeps it until the process exits.
    return directory, open_synthetic(Workspace.from_uri(directory.name), SyntheticSize(4, 2, 2))


def build_small_trainer(name, device, checkpoint=None, **settings):
    """Each epoch is one step."""
    return create_trainer(create_config(name, **settings), open_tiny_dataset()[1], device, checkpoint)
