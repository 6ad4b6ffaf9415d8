"""TVRVI's local branch: pools one token per view from a backbone's maps, and applies two transformer blocks."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid.data.image_size import ImageSize
from reid.models.backbone import Backbone
from reid.models.weights import drop_prefixes
from reid.runtime.device import full_precision

MIN_MAP_SIDE = 7  # The side of Swin's last map. A coarser map cannot separate the views.
MAX_NEW_BLOCK_WIDTH = 512


def _is_swin(backbone: Backbone) -> bool:
    from timm.models.swin_transformer import SwinTransformer

    return isinstance(backbone.network, SwinTransformer)


def extract_view_maps(backbone: Backbone, images: Tensor, swin: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the output of `backbone` for `images`, and the maps (B, C, h, w) that view tokens are pooled from."""
    network: Any = backbone.network
    if swin:
        stage_input = network.layers[-1].downsample(network.layers[:-1](network.patch_embed(images)))
        output = backbone.as_map(network.norm(network.layers[-1].blocks(stage_input)))
        return output, [stage_input.permute(0, 3, 1, 2)]
    output, maps = backbone.with_inner_maps(images)
    return output, _select_pooled_maps(maps)


def _select_pooled_maps(maps: list[Tensor]) -> list[Tensor]:
    """Return the last map whose sides are at least `MIN_MAP_SIDE`, and all maps after it."""
    fine_indices = [index for index, feature_map in enumerate(maps) if min(feature_map.shape[2:]) >= MIN_MAP_SIDE]
    return maps[max(fine_indices, default=0) :]


@full_precision
def pool_regions(maps: Tensor, regions: Tensor) -> Tensor:
    """Average `maps` (B, C, h, w) within each mask of `regions` (B, R, H, W). Returns (B, R, C)."""
    weights = F.adaptive_avg_pool2d(regions, (maps.shape[2], maps.shape[3])).flatten(2)
    return (weights / weights.sum(2, keepdim=True).clamp(min=1e-6)) @ maps.flatten(2).mT


class ViewBranch(nn.Module):
    def __init__(self, backbone: Backbone, image_size: ImageSize) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.swin = _is_swin(backbone)
        network: Any = backbone.network
        if self.swin:
            self.width, originals = backbone.width, network.layers[-1].blocks[-2:]
            self.project: nn.Module = nn.Identity()
            self.blocks = nn.ModuleList(Block(self.width, block.attn.num_heads, qkv_bias=True) for block in originals)
            for block, original in zip(self.blocks, originals, strict=True):
                block.load_state_dict(drop_prefixes(original.state_dict(), "attn.relative_position"))
            self.norm = copy.deepcopy(network.norm)
            return
        maps = _select_pooled_maps(backbone.sample_maps(image_size))
        pooled_width = sum(feature_map.shape[1] for feature_map in maps)
        self.width = min(backbone.width, MAX_NEW_BLOCK_WIDTH)
        head_count = self.width // 64 if self.width % 64 == 0 else 1
        self.project = nn.Sequential(nn.LayerNorm(pooled_width), nn.Linear(pooled_width, self.width))
        # A small layer scale starts the new blocks near the identity function.
        self.blocks = nn.ModuleList(Block(self.width, head_count, 2, qkv_bias=True, init_values=0.1) for _ in range(2))
        self.norm = nn.LayerNorm(self.width)

    def forward(
        self, maps: list[Tensor], regions: Tensor, present: Tensor, view_embeddings: Tensor | float
    ) -> list[Tensor]:
        """Return the first block's input, its output, and the final features, each (B, R, `width`).

        Args:
            maps: From `extract_view_maps`.
            regions: A mask for each view, (B, R, H, W).
            present: Boolean (B, R). Absent views are not attended to.
            view_embeddings: Added to the tokens, broadcastable to (B, R, `width`).
        """
        pooled = torch.cat([pool_regions(feature_map, regions) for feature_map in maps], dim=2)
        tokens = self.project(pooled) + view_embeddings
        # An absent view attends to itself, so that no row of the softmax is empty.
        allowed = present[:, None, None, :] | torch.eye(present.shape[1], dtype=torch.bool, device=present.device)
        mask = torch.where(allowed, 0.0, -torch.inf)
        hidden = self.blocks[0](tokens, attn_mask=mask)
        return [tokens, hidden, self.norm(self.blocks[1](hidden, attn_mask=mask))]
