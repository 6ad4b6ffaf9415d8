"""A U-Net that labels each pixel with the view of the vehicle that it shows."""

from itertools import pairwise
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from reid.data.masks import VIEWS
from reid.utils.config import Settings

LEVEL_COUNT = 5


class ParserSettings(Settings):
    """The settings of a method that needs view masks. The defaults are the TVRVI paper's."""

    parser: str | None = None  # A file from `reid views train`. None trains one on the dataset's own masks.
    parser_width: Annotated[int, Field(ge=1, le=256)] = 64
    parser_size: Annotated[int, Field(ge=32, le=1024)] = 224
    parser_epochs: PositiveInt = 64
    parser_lr: PositiveFloat = 1e-4


def _create_conv_block(in_channels: int, out_channels: int) -> nn.Sequential:
    layers = [
        (nn.Conv2d(width, out_channels, 3, padding=1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
        for width in (in_channels, out_channels)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class ViewParser(nn.Module):
    """`width` is the channel count of the first level, and `size` the side of the input."""

    identity: Tensor

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.width, self.size = width, size
        widths = [width * 2**level for level in range(LEVEL_COUNT)]
        self.down = nn.ModuleList(_create_conv_block(*pair) for pair in pairwise([3, *widths]))
        self.narrow = nn.ModuleList(nn.Conv2d(2 * channels, channels, 1) for channels in reversed(widths[:-1]))
        self.up = nn.ModuleList(_create_conv_block(2 * channels, channels) for channels in reversed(widths[:-1]))
        self.classify = nn.Conv2d(width, 1 + len(VIEWS), 1)
        # With the MSE loss a ReLU follows, which a zero bias could leave without gradients.
        nn.init.constant_(self.classify.bias, 0.5)  # type: ignore[arg-type]
        self.register_buffer("identity", torch.zeros(6, dtype=torch.uint8))
        self._frozen = False

    @property
    def key(self) -> str:
        """The fingerprint under which this parser's masks are stored. It is saved in the buffer `identity`."""
        return bytes(self.identity.tolist()).hex()

    def set_key(self, key: str) -> None:
        self.identity.copy_(torch.tensor(list(bytes.fromhex(key))))

    def freeze(self) -> Self:
        self._frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self._frozen)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 `pixels` (B, H, W, 3) to logits (B, 6, H, W)."""
        maps = pixels.float().permute(0, 3, 1, 2)
        # Fog and night mostly change brightness and contrast, which standardizing each image removes.
        std, mean = torch.std_mean(maps, (1, 2, 3), keepdim=True)
        maps, skip_maps = (maps - mean) / (std + 1), []
        for level, block in enumerate(self.down):
            maps = block(F.max_pool2d(maps, 2) if level else maps)
            skip_maps.append(maps)
        for narrow, block, skip in zip(self.narrow, self.up, reversed(skip_maps[:-1]), strict=True):
            maps = narrow(maps)
            # CUDA autocast would upsample in float32, which only adds memory traffic to a nearest-neighbor copy.
            with torch.autocast(maps.device.type, enabled=False):
                maps = torch.cat([F.interpolate(maps, skip.shape[2:]), skip], dim=1)
            maps = block(maps)
        return self.classify(maps)

    @torch.no_grad()
    def predict_labels(self, pixels: Tensor) -> Tensor:
        """Map uint8 `pixels` (B, H, W, 3) of any size to uint8 view labels (B, H, W)."""
        resized = F.interpolate(pixels.permute(0, 3, 1, 2).float(), self.size, mode="bilinear", antialias=True)
        masks = self(resized.permute(0, 2, 3, 1)).argmax(1, keepdim=True).byte()
        return F.interpolate(masks, pixels.shape[1:3], mode="nearest-exact")[:, 0]
