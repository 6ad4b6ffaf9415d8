"""The entry point of the `reid` program."""

import atexit
import os
import sys
from contextlib import suppress


def run_program() -> None:
    """Run the command line. After the exit handlers, skip the interpreter's teardown, which takes a second or more."""
    exit_code = None

    @atexit.register  # Before any library is imported, so that it runs after their handlers.
    def exit_without_teardown() -> None:
        from reid.utils.memory_importer import has_installed_packages

        # A user's method or weather file may have left a file open, which only teardown flushes.
        if isinstance(exit_code, int) and not has_installed_packages():
            with suppress(AttributeError, OSError):  # Teardown handles a closed or full stream.
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(exit_code)

    from reid.cli import main

    try:
        main()
    except SystemExit as request:
        exit_code = request.code
        raise


if __name__ == "__main__":
    run_program()
