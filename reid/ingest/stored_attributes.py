"""Finds the attributes that belong to a stored evaluation result."""

import pyarrow as pa

from reid.data.dataset import SYNTHETIC, Dataset, read_attributes
from reid.data.records import LABEL_COLUMNS, DatasetRecord
from reid.ingest.synthetic import SyntheticDataset
from reid.storage.workspace import Workspace


def load_attributes(workspace: Workspace, index_path: str) -> pa.Table:
    """Return the attributes for the rows of a dataset index, with the column `camera` if it has cameras.

    Args:
        workspace: Contains the dataset.
        index_path: The index file relative to `workspace`, as an evaluation record gives it. If the dataset has since
            been imported again with the same rows, the result has the newer attributes.
    """
    index = (workspace / index_path).read_table()
    directory = workspace / index_path.rpartition("/")[0]
    attributes = read_attributes(directory)
    if record := DatasetRecord.load(workspace.get_dataset_record_file(directory.name.rpartition(".")[0])):
        dataset = (SyntheticDataset if record.source_format == SYNTHETIC else Dataset)(workspace, record)
        if record.folder == directory.name or dataset.index.select(LABEL_COLUMNS).equals(index.select(LABEL_COLUMNS)):
            attributes = dataset.attributes
    columns = {"camera": index["camera"]} if any(index["camera"].unique().to_pylist()) else {}
    return pa.table(columns | {name: attributes[name] for name in attributes.column_names})
