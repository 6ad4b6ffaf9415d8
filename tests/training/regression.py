"""A linear regression with batch norm and dropout: the smallest stage that has buffers and uses random state."""

import torch
from torch import nn

from reid.methods import Clock, Stage, TrainingBatch
from reid.training.loader import LoadedBatch
from reid.training.train_step import TrainStep

BATCH_SIZES = [4, 4, 4, 4, 3, 4, 4, 3, 4]


def compute_squared_error(network, inputs, labels):
    return {"square": (network(inputs)[:, 0].float() - labels).square().mean()}


def build_step(device, compute_losses=compute_squared_error, **options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1)).to(device.target)
    stage = Stage(
        "train",
        1,
        lambda inputs, labels: compute_losses(network, inputs, labels),
        lambda: torch.optim.SGD(network.parameters(), 0.1),
        lambda clock: 1 / (1 + clock.step),
        lambda *_: [],
        fixed_step=True,
    )
    return network, TrainStep(network, stage, device, **options)


def create_batches(device):
    generator = torch.Generator().manual_seed(0)
    for index, size in enumerate(BATCH_SIZES):
        inputs, labels = map(device.copy_to_device, (torch.rand(size, 2, generator=generator), torch.arange(size)))
        yield LoadedBatch(Clock(0, 1, index, len(BATCH_SIZES)), TrainingBatch(inputs, *[labels] * 4, {}), False)


def train_regression(device, compute_losses=compute_squared_error, **options):
    """Return the final state followed by each step's loss, and how the last step ran."""
    network, step = build_step(device, compute_losses, **options)
    for batch in create_batches(device):
        step(batch)
    state = [value for tensor in network.state_dict().values() for value in tensor.flatten().tolist()]
    return state + [losses["square"] for losses in step.collect_losses()], step.forward_backward.execution
