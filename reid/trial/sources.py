"""The copy of a user's source files that a trial stores."""

from reid.storage.source_bundle import SourceBundle
from reid.trial.store import TrialStore


def save_trial_sources(store: TrialStore, bundle: SourceBundle) -> None:
    """Write the entry file as method.py. If it imports modules of the user's, also write all files under source/."""
    if bundle.modules:
        bundle.save(store.source_directory)
    store.source_file.write_bytes(bundle.source.encode())


def load_trial_sources(store: TrialStore, name: str) -> SourceBundle | None:
    """Read, without running them, the files of the method `name` that `store` was trained with. None if it has none."""
    try:
        bundle = SourceBundle.load(store.source_directory)
        return bundle or SourceBundle(name, store.source_file.read_bytes().decode())
    except (FileNotFoundError, UnicodeError):
        return None
