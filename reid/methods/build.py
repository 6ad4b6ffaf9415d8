"""The one place where a method is instantiated."""

from dataclasses import replace

from reid.errors import UserError
from reid.methods.base import Method
from reid.methods.recipe import Recipe
from reid.methods.training_set import TrainingSetInfo
from reid.models.backbone import Backbone


def build_method(method_class: type[Method], recipe: Recipe, training_set: TrainingSetInfo) -> Method:
    """Instantiate `method_class` for `training_set`, with the input normalization that its backbone expects."""
    method = method_class.__new__(method_class)
    vars(method)["training_set"] = training_set  # Set first, since `__init__` takes only the identity count.
    method_class.__init__(method, recipe, training_set.identity_count)
    if method.preprocessing.has_default_normalization:
        _apply_backbone_normalization(method)
    return method


def _apply_backbone_normalization(method: Method) -> None:
    backbones = [module for module in method.modules() if isinstance(module, Backbone) and module.is_pretrained]
    names = {(backbone.input_spec.mean, backbone.input_spec.std): backbone.name for backbone in backbones}
    if len(names) > 1:
        raise UserError(
            f"The backbones {' and '.join(names.values())} expect different input normalizations. Set "
            f"`preprocessing = Preprocessing(mean=..., std=...)` on {type(method).__name__}."
        )
    if names:
        mean, std = next(iter(names))
        method.preprocessing = replace(method.preprocessing, mean=mean, std=std)
