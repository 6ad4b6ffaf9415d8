import pytest

from reid.ingest.synthetic import SyntheticSize, open_synthetic
from reid.storage.workspace import Workspace


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Four training identities with two images each."""
    return open_synthetic(Workspace.from_uri(tmp_path_factory.mktemp("data")), SyntheticSize(4, 2, 2))
