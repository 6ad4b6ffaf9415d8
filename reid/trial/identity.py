"""A trial's id, which is a digest of everything that determines its weights.

Some different inputs train the same weights: source files that differ only in comments, and `snow` and `snow:3`. If
the workspace already has a trial under one of those ids, it is reused.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from reid.data.batches import IMAGENET_MEAN, IMAGENET_STD
from reid.data.dataset import Dataset
from reid.methods import Method
from reid.models.input_spec import get_input_spec
from reid.storage.hashing import compute_fingerprint
from reid.storage.source_bundle import SourceBundle
from reid.training import trainer
from reid.trial.sources import load_trial_sources
from reid.trial.store import TrialRecord, TrialStore
from reid.weather.names import split_weather

if TYPE_CHECKING:
    from reid.trial.config import Trial, TrialConfig


class TrialIdentity(NamedTuple):
    id: str
    method_version: str  # Of the source text that `id` was computed from.


def drop_default_severity(weather: str) -> str:
    """Return `weather` without a severity that is its kind's default: "snow:3" becomes "snow"."""
    kind = weather.partition(":")[0]
    return kind if split_weather(weather) == split_weather(kind) else weather


def resolve_identity(trial: "Trial") -> TrialIdentity:
    """Return the identity of a stored trial that is equivalent to `trial`, or else its canonical identity."""
    code, workspace = trial.config.code, trial.dataset.workspace
    prefixes = _list_id_prefixes(trial)
    candidates = [_compute_identity(trial, prefix, code.version) for prefix in prefixes]
    if len(candidates) == 1 and code.bundle is None:
        return candidates[0]

    def iterate_equivalent_identities() -> Iterator[TrialIdentity]:
        yield from candidates
        for prefix in prefixes:
            for method_version in _list_stored_versions(trial, prefix):
                yield _compute_identity(trial, prefix, method_version)

    unfinished = []
    for identity in iterate_equivalent_identities():
        store = TrialStore.from_id(workspace, identity.id)
        if store.marker.exists():
            return identity
        if store.record_file.exists():
            unfinished.append(identity)
    return (unfinished or candidates)[0]


def list_method_versions(trial: "Trial") -> list[str]:
    """Return the method versions that are equivalent for `trial`. The first does not depend on comments."""
    code = trial.config.code
    if code.bundle is None:
        return [code.version]
    stored = [version for prefix in _list_id_prefixes(trial) for version in _list_stored_versions(trial, prefix)]
    return [compute_fingerprint(code.base_versions, code.bundle.fingerprint), code.version, *stored]


def compute_literal_id(trial: "Trial", weather: str, method_version: str) -> str:
    """Return the id for this spelling of the training `weather` and `method_version`, ignoring equivalent trials."""
    return _compute_identity(trial, _format_id_prefix(trial, weather), method_version).id


def _list_stored_versions(trial: "Trial", prefix: str) -> list[str]:
    """Return the versions of the sources that are stored under `prefix` and differ from `trial`'s only in comments."""
    code = trial.config.code
    if code.bundle is None:
        return []
    bundles = _list_stored_bundles(trial.dataset, prefix, code.name)
    return [code.compute_version(bundle) for bundle in bundles if bundle.fingerprint == code.bundle.fingerprint]


def _list_id_prefixes(trial: "Trial") -> list[str]:
    """Return the readable part of the id for each spelling of the training weather, the shortest first."""
    weather = trial.condition.weather
    spellings = [weather]
    if not trial.condition.copy:
        short_name, severity = drop_default_severity(weather), split_weather(weather)[1]
        spellings = [short_name, f"{short_name}:{severity}"] if severity and ":" not in short_name else [short_name]
    return [_format_id_prefix(trial, spelling) for spelling in spellings]


def _format_id_prefix(trial: "Trial", weather: str) -> str:
    data = trial.config.data
    return f"{data.dataset}-{trial.config.code.name}-{weather.replace(':', '')}-s{data.seed}-"


def _compute_identity(trial: "Trial", prefix: str, method_version: str) -> TrialIdentity:
    config, dataset = trial.config, trial.dataset
    data_keys = (dataset.record.train_fingerprint, trial.condition.key)
    content: list[Any] = [
        trainer.VERSION,
        config.code.name,
        method_version,
        config.recipe_values,
        data_keys,
        config.data.seed,
    ]
    # The parts below are hashed only when they apply, so that they leave the ids of all other trials unchanged.
    if trial.parser:
        content.append(trial.parser.key)
    if columns := config.code.method.attribute_columns:
        content.append({"attributes": dataset.compute_attribute_fingerprint(columns)})
    if input_specs := _find_nonstandard_inputs(config):
        content.append({"inputs": input_specs})
    trial_id = prefix + compute_fingerprint(*content)

    # The condition's key is the same for `snow` and `snow:3`, but a `weathers` hook can tell them apart.
    if trial.condition.mix and config.code.method.weathers is not Method.weathers:
        explicit_names = _list_explicit_default_severities(trial.condition.mix)
        record = TrialRecord.load(TrialStore.from_id(dataset.workspace, trial_id).record_file)
        if explicit_names != _list_explicit_default_severities(record.setup["mix"] if record else []):
            trial_id = prefix + compute_fingerprint(*content, {"explicit_severities": explicit_names})
    return TrialIdentity(trial_id, method_version)


def _list_explicit_default_severities(mix: Iterable[str]) -> list[str]:
    return sorted(weather for weather in mix if drop_default_severity(weather) != weather)


def _find_nonstandard_inputs(config: "TrialConfig") -> dict[str, dict[str, Any]]:
    """Describe each backbone that replaces ImageNet's normalization, or whose patches do not tile the image."""
    method, recipe = config.code.method, config.recipe
    names = {value for key, value in config.recipe_values.items() if key == "backbone" and isinstance(value, str)}
    if config.code.bundle and (literals := _find_backbone_literals(config.code.bundle)) is not None:
        names |= literals | {value for value in config.recipe_values.values() if isinstance(value, str)}
    elif not config.code.base_versions:
        return {}
    follows_backbone = recipe.pretrained and getattr(method.preprocessing, "has_default_normalization", False)
    inputs: dict[str, dict[str, Any]] = {}
    for name in names:
        if spec := get_input_spec(name):
            if follows_backbone and (spec.mean, spec.std) != (IMAGENET_MEAN, IMAGENET_STD):
                inputs.setdefault(name, {}).update(mean=spec.mean, std=spec.std)
            if not spec.is_tiled(recipe.image_size):
                inputs.setdefault(name, {}).update(patch_size=spec.patch_size)
    return inputs


@cache
def _find_backbone_literals(bundle: SourceBundle) -> frozenset[str] | None:
    """Return the strings in `bundle` that could be a hard-coded backbone name. None if it never uses `Backbone`."""
    sources = [bundle.source, *(source for _, source in bundle.modules)]
    nodes: list[ast.AST] = []
    for source in sources:
        try:
            nodes.append(ast.parse(source))
        except SyntaxError:  # A module that is never imported at run time.
            continue
    literals, uses_backbone = set(), False
    while nodes:
        match node := nodes.pop():
            case ast.AnnAssign(annotation=ast.Name("str")) | ast.Expr(ast.Constant()):
                continue  # A setting's default, which its value supersedes, or a docstring.
            case ast.Constant(str(text)):
                literals.add(text)
            case ast.alias("Backbone") | ast.Name("Backbone") | ast.Attribute(attr="Backbone"):
                uses_backbone = True
        nodes += ast.iter_child_nodes(node)
    return frozenset(literals) if uses_backbone else None


# A plan opens each dataset once, so this cache lasts for one plan.
_stored_bundles: WeakKeyDictionary[Dataset, dict[str, list[SourceBundle]]] = WeakKeyDictionary()
_stored_ids: WeakKeyDictionary[Dataset, list[str]] = WeakKeyDictionary()


def _list_stored_bundles(dataset: Dataset, prefix: str, name: str) -> list[SourceBundle]:
    """Return the distinct source files of the stored trials whose ids start with `prefix`."""
    if dataset not in _stored_ids:
        _stored_ids[dataset] = [directory.name for directory in dataset.workspace.trials_directory.list_directory()]
    bundles_by_prefix = _stored_bundles.setdefault(dataset, {})
    if prefix not in bundles_by_prefix:
        trial_ids = [trial_id for trial_id in _stored_ids[dataset] if trial_id.startswith(prefix)]
        bundles = [load_trial_sources(TrialStore.from_id(dataset.workspace, trial_id), name) for trial_id in trial_ids]
        bundles_by_prefix[prefix] = list(dict.fromkeys(filter(None, bundles)))
    return bundles_by_prefix[prefix]
