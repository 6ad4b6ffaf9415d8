"""Vehicle re-identification in bad weather."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reid.errors import TrialsFailed, UserError

if TYPE_CHECKING:
    from reid.api import calibrate, load_model, results, run_sweep, score

__version__ = "0.1.0"
__all__ = ["TrialsFailed", "UserError", "calibrate", "load_model", "results", "run_sweep", "score"]


def __getattr__(name: str) -> Any:
    """Import `reid.api` on first use, since every module of the package imports this one."""
    if name not in __all__:
        raise AttributeError(f"module 'reid' has no attribute '{name}'")
    return getattr(import_module("reid.api"), name)
