"""Versioned JSON documents."""

from contextlib import suppress
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from reid.errors import UserError
from reid.storage.paths import FORMAT_VERSION, StoragePath, validate_format_version


class Record(BaseModel):
    """A stored JSON document."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT_VERSION

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> Self:
        """Parse `text`. Raises `UserError`, naming `source`, if it is damaged or in a newer format."""
        try:
            record = cls.model_validate_json(text)
        except ValidationError:
            with suppress(ValidationError):  # A newer format need not have this release's fields.
                validate_format_version(Record.model_validate_json(text).format, source)
            raise UserError(f"{source} is damaged. Delete it, and rerun the command that created it.") from None
        validate_format_version(record.format, source)
        return record

    @classmethod
    def load(cls, file: StoragePath) -> Self | None:
        """Return the record in `file`, or None if the file does not exist."""
        try:
            return cls.from_json(file.read_bytes(), file)
        except FileNotFoundError:
            return None

    def save(self, file: StoragePath) -> None:
        file.write_bytes(self.model_dump_json(indent=1).encode())
