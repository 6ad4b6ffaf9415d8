"""Counter-based noise: a hash of a key and a position, which is identical on every device and in every batch."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from reid.weather.batch import Generators

QUANTILE_COUNT = 2**16
POSITION_MULTIPLIER = 0x61C88647
HASH_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


def sample_key(rng: np.random.Generator) -> int:
    """Return 32 random bits as a signed integer, since the hash uses wrapping int32 arithmetic."""
    key = int(rng.integers(2**32))
    return key - 2**32 if key >= 2**31 else key


def sample_keys(generators: Generators) -> np.ndarray:
    return np.array([sample_key(rng) for rng in generators], np.int32)


def hash_positions(keys: Tensor, positions: Tensor) -> Tensor:
    """Hash int32 `keys` and `positions`, which broadcast, to uniform int32 values in [0, QUANTILE_COUNT)."""
    state = torch.add(keys, positions, alpha=POSITION_MULTIPLIER)
    for multiplier in HASH_MULTIPLIERS:
        # The mask turns the arithmetic shift of a signed integer into a logical shift.
        state.bitwise_xor_((state >> 15).bitwise_and_(0x1FFFF)).mul_(multiplier)
    return state.bitwise_right_shift_(16).bitwise_and_(QUANTILE_COUNT - 1)


def generate_quantiles(keys: Tensor, count: int) -> Tensor:
    """Return (B, count) uniform int32 values in [0, QUANTILE_COUNT) for the int32 `keys` (B,)."""
    return hash_positions(keys[:, None], torch.arange(count, dtype=torch.int32, device=keys.device))


def generate_normal_noise(keys: Tensor, count: int) -> Tensor:
    """Return (B, count) standard normal values for the int32 `keys` (B,)."""
    return _get_normal_quantiles(keys.device).index_select(0, generate_quantiles(keys, count).view(-1)).view(-1, count)


def get_quantile_probabilities() -> Tensor:
    """Return the float64 cumulative probability at the center of each quantile."""
    return (torch.arange(QUANTILE_COUNT, dtype=torch.float64) + 0.5) / QUANTILE_COUNT


@cache
def _get_normal_quantiles(device: torch.device) -> Tensor:
    return torch.special.ndtri(get_quantile_probabilities()).float().to(device)
