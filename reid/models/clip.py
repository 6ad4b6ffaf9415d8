"""CLIP's towers as CLIP-ReID uses them, built from timm's networks. All load OpenAI's tensor names."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid.data.image_size import ImageSize, to_image_shape
from reid.models.weights import Renames, StateDict, load_state_strictly, rename_keys

STRIDE = 16
HEAD_WIDTH = 64
TEXT_WIDTH = 512
PROMPT_VECTORS = 4
# "A photo of a X X X X <noun>." between its start and end tokens. The learned vectors take the place of the Xs.
PREFIX_TOKENS = [49406, 320, 1125, 539, 320]
NOUN_TOKENS = {"person": 2533, "vehicle": 5299}
END_TOKENS = [269, 49407]
TOKENS = len(PREFIX_TOKENS) + PROMPT_VECTORS + 1 + len(END_TOKENS)

_BLOCK_NAMES: Renames = (
    (r"transformer\.resblocks", "blocks"),
    (r"\.ln_(\d)", r".norm\1"),
    (r"in_proj_", "qkv."),
    (r"out_proj", "proj"),
    (r"mlp\.c_fc", "mlp.fc1"),
    (r"mlp\.c_proj", "mlp.fc2"),
)


class ImageTower(nn.Module):
    """Maps images to three (B, C) features: an inner one, the last one, and its projection into the text space."""

    widths: tuple[int, int]  # The sizes of the last feature and of its projection.

    def load_openai(self, state: StateDict, resize: bool) -> None:
        raise NotImplementedError


class ResNetTower(ImageTower):
    widths = (2048, 1024)

    def __init__(self, image_size: ImageSize) -> None:
        super().__init__()
        from timm.models.byobnet import ByobNet, model_cfgs

        config: Any = model_cfgs["resnet50_clip_gap"]
        stages = (*config.blocks[:3], replace(config.blocks[3], s=1))
        self.trunk: Any = ByobNet(replace(config, blocks=stages), num_classes=0, zero_init_last=False)
        self.grid_size = [side // STRIDE for side in to_image_shape(image_size)]
        self.attnpool = AttentionPool(math.prod(self.grid_size), *self.widths)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inner = self.trunk.stages[:3](self.trunk.stem(images))
        last = self.trunk.stages[3](inner)
        return inner.mean((2, 3)), last.mean((2, 3)), self.attnpool(last)

    def load_openai(self, state: StateDict, resize: bool) -> None:
        renames: Renames = (
            (r"^(conv|bn)(\d)", r"trunk.stem.conv\2.\1"),
            *((rf"^layer{stage + 1}", f"trunk.stages.{stage}") for stage in range(4)),
            (r"(\d)\.(conv|bn)([13])", r"\1.conv\3_1x1.\2"),
            (r"(\d)\.(conv|bn)2", r"\1.conv2_kxk.\2"),
            (r"downsample\.0", "shortcut.conv.conv"),
            (r"downsample\.1", "shortcut.conv.bn"),
        )
        state, key = rename_keys(state, renames), "attnpool.positional_embedding"
        if resize and key in state:
            state[key] = resize_positions(state[key], self.grid_size)
        load_state_strictly(self, state, "CLIP's ResNet-50")


class AttentionPool(nn.Module):
    """CLIP's attention pool for the mean token alone, which avoids projecting keys and values per position."""

    def __init__(self, positions: int, width: int, output: int) -> None:
        super().__init__()
        self.positional_embedding = nn.Parameter(torch.randn(positions + 1, width) / width**0.5)
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, width) for _ in range(3))
        self.c_proj = nn.Linear(width, output)
        self.k_proj.bias.requires_grad_(False)  # It adds a constant to every score, which softmax removes.

    def build_tokens(self, maps: Tensor) -> Tensor:
        tokens = maps.flatten(2).mT
        return torch.cat([tokens.mean(1, keepdim=True), tokens], dim=1) + self.positional_embedding

    def forward(self, maps: Tensor) -> Tensor:
        tokens = self.build_tokens(maps).to(maps.dtype)
        query = self.q_proj(tokens[:, 0]).unflatten(1, (-1, HEAD_WIDTH)) / HEAD_WIDTH**0.5
        to_keys, to_values = (layer.weight.unflatten(0, (-1, HEAD_WIDTH)) for layer in (self.k_proj, self.v_proj))
        scores = torch.einsum("bhd,hdc->bhc", query, to_keys) @ tokens.mT
        values = torch.einsum("bhc,hdc->bhd", scores.softmax(2) @ tokens, to_values)
        return self.c_proj(values.flatten(1) + self.v_proj.bias)


class VisionTower(ImageTower):
    widths = (768, 512)

    def __init__(self, image_size: ImageSize) -> None:
        super().__init__()
        import timm

        self.trunk: Any = timm.create_model("vit_base_patch16_clip_quickgelu_224", img_size=image_size, num_classes=0)
        self.proj = nn.Parameter(torch.randn(self.widths) / self.widths[0] ** 0.5)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        trunk = self.trunk
        patches = trunk.patch_embed(images)
        tokens = torch.cat([trunk.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1) + trunk.pos_embed
        tokens = trunk.blocks[:-1](trunk.norm_pre(tokens))
        feature = trunk.norm(self.compute_class_token(trunk.blocks[-1], tokens))
        return tokens[:, 0], feature, feature @ self.proj

    def compute_class_token(self, block: Any, tokens: Tensor) -> Tensor:
        """Run the last `block` for the class token alone. Nothing reads its output for the other tokens."""
        query, key, value = block.attn.qkv(block.norm1(tokens)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        token = tokens[:, 0] + block.attn.proj(F.scaled_dot_product_attention(query[:, :, :1], key, value).flatten(1))
        return token + block.mlp(block.norm2(token))

    def load_openai(self, state: StateDict, resize: bool) -> None:
        renames: Renames = (
            *_BLOCK_NAMES,
            (r"^conv1", "patch_embed.proj"),
            (r"^class_embedding", "cls_token"),
            (r"^positional_embedding", "pos_embed"),
            (r"^ln_pre", "norm_pre"),
            (r"^ln_post", "norm"),
            (r"^(?!proj$)", "trunk."),
        )
        state = rename_keys(state, renames)
        if {"trunk.pos_embed", "trunk.cls_token"} <= state.keys():
            positions = state["trunk.pos_embed"]
            positions = resize_positions(positions, list(self.trunk.patch_embed.grid_size)) if resize else positions
            state |= {"trunk.pos_embed": positions[None], "trunk.cls_token": state["trunk.cls_token"].view(1, 1, -1)}
        load_state_strictly(self, state, "CLIP's ViT-B/16")


def resize_positions(positions: Tensor, grid_size: list[int]) -> Tensor:
    """Resample embeddings (1 + N, C) to a grid of `grid_size` as the authors do: bilinear, with no antialiasing."""
    from timm.layers import resample_abs_pos_embed

    return resample_abs_pos_embed(positions[None].float(), grid_size, interpolation="bilinear", antialias=False)[0]


class TextTower(nn.Module):
    """Maps learned vectors (B, 4, 512), inserted into the prompt template, to text features (B, output).

    Attention is causal and the output is read at the end token, so the 65 padding tokens after it are never computed.
    """

    def __init__(self, output: int) -> None:
        super().__init__()
        from timm.layers import QuickGELU
        from timm.models.vision_transformer import Block

        block: Any = partial(Block, TEXT_WIDTH, TEXT_WIDTH // HEAD_WIDTH, qkv_bias=True, act_layer=QuickGELU)
        self.blocks = nn.ModuleList(block(norm_layer=nn.LayerNorm) for _ in range(12))
        self.ln_final = nn.LayerNorm(TEXT_WIDTH)
        self.prefix = nn.Parameter(0.02 * torch.randn(len(PREFIX_TOKENS), TEXT_WIDTH))
        self.suffix = nn.Parameter(0.02 * torch.randn(1 + len(END_TOKENS), TEXT_WIDTH))
        self.positional_embedding = nn.Parameter(0.01 * torch.randn(TOKENS, TEXT_WIDTH))
        self.text_projection = nn.Parameter(torch.randn(TEXT_WIDTH, output) / TEXT_WIDTH**0.5)
        self.requires_grad_(False)

    def forward(self, prompts: Tensor) -> Tensor:
        prefix, suffix = (part.expand(len(prompts), -1, -1) for part in (self.prefix, self.suffix))
        tokens = torch.cat([prefix, prompts, suffix], dim=1) + self.positional_embedding
        for block in self.blocks:
            tokens = block(tokens, is_causal=True)
        return self.ln_final(tokens[:, TOKENS - 1]) @ self.text_projection

    def load_openai(self, state: StateDict, prefix: Tensor, suffix: Tensor) -> None:
        used = {"prefix": prefix, "suffix": suffix[: len(self.suffix)]}
        used |= {key: state[key][:TOKENS] for key in state.keys() & {"positional_embedding"}}
        load_state_strictly(self, rename_keys(state, _BLOCK_NAMES) | used, "CLIP's text tower")
