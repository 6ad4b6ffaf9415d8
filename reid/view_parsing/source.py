"""Save and load view parser files, and locate the parser that a trial depends on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open

from reid.data.dataset import SYNTHETIC, Dataset
from reid.errors import UserError
from reid.models.view_parser import ParserSettings, ViewParser
from reid.models.weights import copy_to_host, load_state_strictly
from reid.runtime.device import Device
from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import StoragePath
from reid.storage.records import Record
from reid.view_parsing import training
from reid.view_parsing.labels import load_dataset_examples


class ParserRecord(Record):
    width: int
    size: int
    scores: training.ParserScores


def save_parser(parser: ViewParser, scores: training.ParserScores, file: StoragePath) -> None:
    """Write `parser` and `scores` to `file` as safetensors, and set `parser.key` to the hash of its weights."""
    record = ParserRecord(width=parser.width, size=parser.size, scores=scores)
    weights = copy_to_host(parser.state_dict())
    weights["identity"].zero_()
    parser.set_key(compute_fingerprint(hashlib.sha256(safetensors.torch.save(weights)).hexdigest()))
    file.write_bytes(
        safetensors.torch.save(copy_to_host(parser.state_dict()), {"reid.parser": record.model_dump_json()})
    )


def read_parser_record(file: Path) -> ParserRecord:
    try:
        with safe_open(file, "pt") as reader:
            return ParserRecord.from_json((reader.metadata() or {})["reid.parser"], file)
    except (SafetensorError, KeyError, OSError):
        problem = "is damaged, or is not a view parser" if file.is_file() else "does not exist"
        raise UserError(f"{file} {problem}. `reid views train` creates one.") from None


def load_parser(file: Path) -> ViewParser:
    record = read_parser_record(file)
    parser = ViewParser(record.width, record.size)
    load_state_strictly(parser, safetensors.torch.load_file(file), "the view parser")
    return parser.freeze()


def read_parser_key(file: StoragePath) -> str:
    return load_parser(file.get_local_path()).key


@dataclass(frozen=True)
class ParserSource:
    """The parser of a trial: the file in `settings.parser`, or one trained on the masks of `dataset`."""

    dataset: Dataset
    settings: ParserSettings

    def check(self) -> None:
        """Raise `UserError` if there is neither a parser file nor masks to train a parser on."""
        if not self.settings.parser and self.dataset.record.source_format != SYNTHETIC:
            raise UserError(
                f"This method needs a view parser, and '{self.dataset.label}' has no view labels to train one on. Run "
                "`reid views train LABELS --out parser.safetensors` on a directory of Labelme polygons, on PVEN's "
                "poly.json or on `synthetic`, and set `parser: parser.safetensors`."
            )

    @property
    def key(self) -> str:
        file_hash = self.settings.parser
        return compute_fingerprint(
            file_hash or (training.VERSION, self.dataset.record.train_fingerprint, self.settings.model_dump())
        )

    @property
    def file(self) -> StoragePath:
        return self.dataset.workspace.parsers_directory / f"{self.key}.safetensors"

    def train_and_save(self, device: Device) -> None:
        """Train a parser on the dataset's masks, and write it to `self.file` unless another process already has."""
        train_examples, holdout_examples = load_dataset_examples(self.dataset)
        parser = training.train_parser(train_examples, self.settings, device)
        scores = training.score_parser(parser, holdout_examples, device)
        if not self.file.exists():
            save_parser(parser, scores, self.file)

    def load(self, device: Device) -> ViewParser:
        """Load the frozen parser onto `device`."""
        return device.move_module(load_parser(self.file.get_local_path()))
