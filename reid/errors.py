"""Exceptions for invalid input and failed trials, and helpers that format their messages."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Invalid user input. The message names the cause and the fix, and the CLI prints it without a traceback."""


class TrialsFailed(Exception):
    """Raised after a sweep's other trials have finished. `failures` maps each failed trial id to its error."""

    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__(format_truncated_list((f"{trial_id}: {cause}" for trial_id, cause in failures.items()), 3))
        self.failures = failures


def get_first_line(error: BaseException | str) -> str:
    """Return the first non-blank line of `error`'s message, or "" if it has no message."""
    return str(error).strip().partition("\n")[0].strip()


def format_unknown_name(kind: str, name: str, known: Iterable[str], listed: int = 40) -> str:
    """Format "Unknown `kind` `name`", with the closest match in `known` and its first `listed` entries."""
    choices = list(known)
    message = f"Unknown {kind} '{name}'."
    if close_matches := difflib.get_close_matches(name.lower(), choices, n=1):
        message += f" Did you mean '{close_matches[0]}'?"
    if listed:
        message += f" Choose from: {format_truncated_list(choices, listed)}."
    return message


def format_truncated_list(names: Iterable[str], limit: int = 10) -> str:
    """Join the first `limit` names with commas, and append the count of the remaining ones."""
    all_names = list(names)
    suffix = f" and {len(all_names) - limit:,} more" if len(all_names) > limit else ""
    return ", ".join(all_names[:limit]) + suffix
