"""Wraps any timm network, or ResNet-50-IBN-a, as a function from images to a feature map."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from reid.data.batches import IMAGENET_MEAN, IMAGENET_STD
from reid.data.image_size import ImageSize, to_image_shape
from reid.errors import UserError, format_unknown_name
from reid.models.ibn import create_fast_reid_resnet
from reid.models.input_spec import InputSpec, get_input_spec
from reid.models.weights import StateDict, drop_prefixes, load_pretrained_state, load_state_strictly
from reid.storage.downloads import Download, HubFile, UrlFile

IBN = "resnet50_ibn_a"
IBN_WEIGHTS = UrlFile(
    "https://github.com/XingangPan/IBN-Net/releases/download/v1.0/resnet50_ibn_a-d9d0bb7b.pth", "d9d0bb7b"
)


class Backbone(nn.Module):
    """Maps images (B, 3, H, W) to a feature map (B, `width`, h, w). A ResNet's last stage has stride 1.

    Args:
        name: A timm model name, or "resnet50_ibn_a".
        image_size: The side of the input, or its (height, width).
        pretrained: True downloads the weights, False starts from random ones, and a path loads that file.
    """

    def __init__(self, name: str, image_size: ImageSize, pretrained: bool | str) -> None:
        super().__init__()
        state = load_pretrained_state(pretrained, get_backbone_download(name), name)
        self.name, self.image_shape, self.is_pretrained = name, to_image_shape(image_size), bool(pretrained)
        self.input_spec = get_input_spec(name) or InputSpec(IMAGENET_MEAN, IMAGENET_STD, patch_size=1)
        self.network = _create_ibn_resnet(state) if name == IBN else _create_timm_network(name, image_size, state)
        self.width: int = self.network.num_features
        remove_last_stride(self.network)

    def forward(self, images: Tensor) -> Tensor:
        return self.as_map(self.network.forward_features(images))

    def forward_tokens(self, images: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Return a vision transformer's output tokens (B, N, `width`), with the class token first.

        Args:
            images: Normalized images (B, 3, H, W).
            offsets: (B, `width`), added to every token of each image together with the position embedding.
        """
        network = self.network
        if not all(hasattr(network, name) for name in ("patch_drop", "norm_pre")) or hasattr(network, "rope"):
            raise UserError(
                f"backbone={self.name!r} is not a timm VisionTransformer, which forward_tokens() requires. "
                "Use a model that is, such as 'vit_small_patch16_224'."
            )
        tokens = network._pos_embed(network.patch_embed(images))
        if offsets is not None:
            tokens = tokens + offsets[:, None]
        return network.norm(network.blocks(network.norm_pre(network.patch_drop(tokens))))

    def with_inner_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the output of `forward`, and the feature map (B, C, h, w) of every stage, the last included."""
        if not hasattr(self.network, "forward_intermediates"):
            raise UserError(
                f"backbone={self.name!r} does not implement forward_intermediates(), which this method requires. "
                "Use a model that does, such as 'resnet50'."
            )
        output, maps = self.network.forward_intermediates(images)
        return self.as_map(output), maps

    @torch.no_grad()
    def sample_maps(self, image_size: ImageSize) -> list[Tensor]:
        """Return every stage's feature map for one blank image of `image_size`, to read their shapes."""
        maps = self.eval().with_inner_maps(torch.zeros(1, 3, *to_image_shape(image_size)))[1]
        self.train()
        return maps

    def as_map(self, features: Tensor) -> Tensor:
        """Convert tokens (B, N, C) or a channels-last map (B, h, w, C) to (B, C, h, w), without class tokens."""
        if features.ndim == 3:
            patches = features[:, getattr(self.network, "num_prefix_tokens", 0) :]
            patch_count, (height, width) = patches.shape[1], self.image_shape
            row_count = max(1, round(math.sqrt(patch_count * height / width)))
            return patches.mT.unflatten(2, (row_count, -1) if patch_count % row_count == 0 else (-1, 1))
        is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC" or features.shape[1] != self.width
        return features.permute(0, 3, 1, 2) if is_channels_last else features

    def validate_image_size(self) -> None:
        """Raise `UserError` if the network's patches would leave out part of the image."""
        if self.input_spec.is_tiled(self.image_shape):
            return
        patch_size = self.input_spec.patch_size
        side = next(side for side in self.image_shape if side % patch_size)
        smaller_side = side - side % patch_size
        raise UserError(
            f"image_size must be a multiple of {patch_size}, the patch size of {self.name}, which would otherwise "
            f"ignore the image's right and bottom edges. Use {smaller_side} or {smaller_side + patch_size} in place "
            f"of {side}."
        )


def get_backbone_download(name: str) -> Download | None:
    """Return the pretrained weights of the backbone `name`, or None. Raises `UserError` if `name` is unknown."""
    if name == IBN:
        return IBN_WEIGHTS
    import timm  # Imported lazily, since it takes seconds and planning a finished sweep does not need it.

    if not timm.is_model(name):
        raise UserError(
            format_unknown_name("backbone", name, [IBN, *timm.list_models()], listed=0) + " Any timm name works."
        )
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tagged_names = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise UserError(format_unknown_name("backbone", name, tagged_names)) from None
    if not (config and config.hf_hub_id):
        return None
    return HubFile(config.hf_hub_id, config.hf_hub_filename or "model.safetensors")


def _create_timm_network(name: str, image_size: ImageSize, state: StateDict | None) -> Any:
    import timm

    with torch.device("meta"):
        meta_network: Any = timm.create_model(name)
    takes_image_size = "img_size" in inspect.signature(type(meta_network)).parameters
    options: dict[str, Any] = {"img_size": image_size} if takes_image_size else {}
    if state:
        # With another num_classes, timm silently skips tensors that do not fit. So keep its classifier, as zeros.
        heads = meta_network.pretrained_cfg.get("classifier") or ()
        prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
        head_state = {
            key: torch.zeros(value.shape)
            for key, value in meta_network.state_dict().items()
            if key.startswith(prefixes)
        }
        overlay = {"state_dict": state | head_state, "label_offset": 0}
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    try:
        network: Any = timm.create_model(name, **options)
    except (RuntimeError, KeyError, ValueError, AssertionError) as error:
        raise UserError(
            f"The weights or the image size do not fit {name}: {' '.join(str(error).split())[:300]}"
        ) from None
    network.reset_classifier(0)
    return network


def remove_last_stride(network: Any) -> None:
    """If `network` is a ResNet, make its last stage keep the resolution of its input."""
    from timm.models.resnet import ResNet

    if not isinstance(network, ResNet):
        return
    block: Any = network.get_submodule("layer4.0")
    for name, module in list(block.named_modules()):
        if getattr(module, "stride", 1) in (2, (2, 2)):
            if isinstance(module, nn.Conv2d):
                module.stride = (1, 1)
            elif not list(module.children()):  # A pooling or blur layer that only downsamples.
                block.set_submodule(name, nn.Identity())


def _create_ibn_resnet(state: StateDict | None) -> Any:
    network = create_fast_reid_resnet("resnet50", use_ibn=True)
    if state:
        load_state_strictly(network, drop_prefixes(state, "fc."), IBN)
    return network
