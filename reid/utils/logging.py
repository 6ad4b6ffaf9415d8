"""Log messages and progress bars. Both go to standard error, so that standard output holds only results.

API users silence them with `logging.getLogger("reid").setLevel(...)`, and capture them by adding a handler there.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from reid.utils.worker_context import get_worker_context

if TYPE_CHECKING:
    from rich.console import Console

LOG_INTERVAL_SECONDS = 30
_PREFIXES_AND_STYLES = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}


@cache
def _get_console() -> "Console":
    from rich.console import Console

    # Messages contain user-supplied names, which must not be parsed as markup.
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    """Prints records above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = _PREFIXES_AND_STYLES.get(record.levelno, ("", None))
        _get_console().print(prefix + self.format(record), style=style)


def get_logger(name: str) -> logging.Logger:
    """Return the logger of the module `name`. Importing this function installs the package's handler."""
    return logging.getLogger(name)


package_logger = get_logger("reid")
package_logger.addHandler(ConsoleHandler())
package_logger.propagate = False  # A handler on the root logger would print each message a second time.
if package_logger.level == logging.NOTSET:
    package_logger.setLevel(logging.INFO)


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`, which updates a progress bar on a terminal and logs a periodic line elsewhere."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = _get_console()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task_id = bar.add_task(description, total=total)
    show_bar = console.is_terminal and package_logger.isEnabledFor(logging.INFO)
    last_logged_at = time.monotonic()
    on_progress = get_worker_context().on_progress

    def advance(count: int) -> None:
        nonlocal last_logged_at
        bar.advance(task_id, count)
        if on_progress:
            on_progress()
        if not show_bar and time.monotonic() - last_logged_at > LOG_INTERVAL_SECONDS:
            last_logged_at = time.monotonic()
            package_logger.info(f"{description}: {int(bar.tasks[0].completed):,}/{total:,}")

    with bar if show_bar else nullcontext():
        yield advance
