"""Loads the ResNet and ResNet-IBN checkpoints of fast-reid (He et al., 2020), for evaluation only."""

import re
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor, nn

from reid.data.batches import Preprocessing
from reid.errors import UserError
from reid.methods.base import Method
from reid.methods.recipe import Recipe
from reid.models import GeneralisedMean
from reid.models.backbone import remove_last_stride
from reid.models.ibn import NonLocalBlock, create_fast_reid_resnet
from reid.models.weights import StateDict, drop_prefixes, load_state_strictly, rename_keys
from reid.utils.logging import get_logger

logger = get_logger(__name__)

# By whether the blocks are bottlenecks, and by the number of blocks in the third stage.
ARCHITECTURES = {
    (False, 2): "resnet18",
    (False, 6): "resnet34",
    (True, 6): "resnet50",
    (True, 23): "resnet101",
    (True, 36): "resnet152",
}
TRAINING_ONLY_PREFIXES = ("heads.weight", "heads.classifier.", "pixel_mean", "pixel_std")


def read_fast_reid_preprocessing(state: StateDict, default: Preprocessing) -> Preprocessing:
    """Return `default` with the normalization in `state`, if it has one. fast-reid stores it on a scale of 0 to 255."""
    if not {"pixel_mean", "pixel_std"} <= state.keys():
        return default
    mean, std = (tuple((state[key].flatten().double() / 255).tolist()) for key in ("pixel_mean", "pixel_std"))
    return replace(default, mean=mean, std=std)


class FastReidModel(Method):
    """The network that produced `state`. Its depth, IBN layers, non-local blocks and head are read from the keys."""

    class Settings(Recipe):
        pooling: Literal["average", "gem"] | None = None  # Only needed if the checkpoint has no learned GeM power.
        last_stride: Literal[1, 2] = 1

    def __init__(self, settings: Settings, state: StateDict) -> None:
        super().__init__(settings, identities=1)
        self.preprocessing = read_fast_reid_preprocessing(state, Preprocessing(test_resize="bicubic"))
        renames = ((r"^heads\.bnneck\.(?=\D)", "heads.bottleneck.0."), (r"^heads\.(bnneck\.)", "heads.bottleneck."))
        state = rename_keys(drop_prefixes(state, *TRAINING_ONLY_PREFIXES), renames)
        self.backbone = _create_backbone(state, settings.last_stride)
        self.heads = nn.ModuleDict({"bottleneck": _create_neck(state, self.backbone.num_features)})
        has_learned_power = "heads.pool_layer.p" in state
        if has_learned_power and settings.pooling == "average":
            raise UserError("pooling=average does not fit this checkpoint, which has a learned GeM power.")
        if has_learned_power or settings.pooling == "gem":
            self.heads["pool_layer"] = GeneralisedMean()
        elif settings.pooling is None:
            logger.warning(
                "The checkpoint does not record its pooling, so fast-reid's default, the average, is used. If its "
                "POOL_LAYER is GeneralizedMeanPooling or gempool, as in the VehicleID model, add --set pooling=gem."
            )
        load_state_strictly(
            self, state, "fast-reid's ResNet", skipped=() if has_learned_power else ("heads.pool_layer.",)
        )
        _attach_non_local_blocks(self.backbone)

    def embed(self, images: Tensor) -> Tensor:
        maps = self.backbone.forward_features(images)
        pooled = self.heads["pool_layer"](maps) if "pool_layer" in self.heads else maps.mean((2, 3))
        return self.heads["bottleneck"](pooled[..., None, None]).flatten(1)


def _count_modules(state: StateDict, prefix: str) -> int:
    """Return the length of the module list whose keys in `state` start with `prefix`."""
    return len({match[1] for key in state if (match := re.match(rf"{re.escape(prefix)}\.(\d+)\.", key))})


def _create_backbone(state: StateDict, last_stride: int) -> Any:
    name = ARCHITECTURES.get(("backbone.layer1.0.conv3.weight" in state, _count_modules(state, "backbone.layer3")))
    if name is None:
        raise UserError(
            "The weights do not fit baseline, which loads fast-reid's ResNet-18 to ResNet-152, with or without IBN. "
            "Export any other network to ONNX, and run `reid eval MODEL.onnx`."
        )
    network = create_fast_reid_resnet(name, use_ibn="backbone.layer1.0.bn1.IN.weight" in state)
    if last_stride == 1:
        remove_last_stride(network)
    for stage in range(1, 5):
        blocks = nn.ModuleList()
        for index in range(_count_modules(state, f"backbone.NL_{stage}")):
            inner_channels, channels = state[f"backbone.NL_{stage}.{index}.g.weight"].shape[:2]
            blocks.append(NonLocalBlock(channels, inner_channels))
        network.add_module(f"NL_{stage}", blocks)
    return network


def _attach_non_local_blocks(network: Any) -> None:
    """Move each stage's N non-local blocks into the stage, one after each of its last N residual blocks."""
    for stage in range(1, 5):
        layer, blocks = getattr(network, f"layer{stage}"), getattr(network, f"NL_{stage}")
        delattr(network, f"NL_{stage}")
        for index, block in enumerate(blocks, len(layer) - len(blocks)):
            layer[index] = nn.Sequential(layer[index], block)


def _create_neck(state: StateDict, width: int) -> nn.Sequential:
    """Create the optional 1x1 convolution and the optional batch norm that follow the pooling."""
    layers = nn.Sequential()
    for index in range(_count_modules(state, "heads.bottleneck")):
        weight = state.get(f"heads.bottleneck.{index}.weight")
        if weight is not None and weight.ndim == 4:
            layers.append(nn.Conv2d(width, len(weight), 1, bias=False))
            width = len(weight)
        else:
            layers.append(nn.BatchNorm2d(width))
    return layers
