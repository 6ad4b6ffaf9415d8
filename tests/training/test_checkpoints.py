import pytest
import timm.optim
import torch
from torch import nn

from reid.errors import UserError
from reid.training.checkpoints import Checkpoint, CheckpointManager
from reid.training.history import EpochMetrics

SCALER = torch.amp.GradScaler("cpu", enabled=False)
EPOCH = EpochMetrics(stage="train", steps=1, losses={}, lr=1, images=1, seconds=1, finished_at=0)


class DecayingSgd(torch.optim.Optimizer):
    """Keeps Python numbers, a list and an infinite value in its state and its parameter groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "scale": 1.0, "limit": float("inf")})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["scale"] = min(0.9 * group["scale"], group["limit"])
            for parameter in group["params"]:
                state = self.state[parameter]
                state["weight"] = state.get("weight", 1) / 3
                state["gradients"] = [*state.get("gradients", [])[-1:], parameter.grad.bfloat16()]
                parameter -= group["scale"] * state["weight"] * sum(state["gradients"])


OPTIMIZERS = {
    "lamb": timm.optim.Lamb,
    "adan": timm.optim.Adan,
    "madgrad": timm.optim.MADGRAD,
    "adafactor_big_vision": timm.optim.AdafactorBigVision,
    "nadam": torch.optim.NAdam,
    "fused_adam": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "custom": DecayingSgd,
}


def create_network():
    torch.manual_seed(0)
    return nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)


def run_steps(network, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        network(torch.linspace(-1, 1, 75).view(1, 3, 5, 5)).square().mean().backward()
        optimizer.step()


def capture_checkpoint(epoch_count):
    network = create_network()
    return Checkpoint.capture([EPOCH] * epoch_count, network, torch.optim.SGD(network.parameters()), SCALER)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_checkpoint_resumes_optimizer_exactly(name):
    reference, resumed = create_network(), create_network()
    reference_optimizer, resumed_optimizer = (OPTIMIZERS[name](module.parameters()) for module in (reference, resumed))
    run_steps(reference, reference_optimizer)
    content = Checkpoint.capture([EPOCH], reference, reference_optimizer, SCALER).to_bytes()
    checkpoint = Checkpoint.from_bytes(content, "checkpoint")
    checkpoint.restore_network(resumed)
    checkpoint.restore_optimizer(resumed_optimizer, SCALER)
    run_steps(reference, reference_optimizer)
    run_steps(resumed, resumed_optimizer)
    torch.testing.assert_close(resumed.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_checkpoint_rejects_unserializable_optimizer_state():
    network = create_network()
    optimizer = torch.optim.SGD(network.parameters())
    optimizer.state[network.weight]["seen"] = {1}
    with pytest.raises(UserError, match=r"type set in optimizer\.0\.seen"):
        Checkpoint.capture([], network, optimizer, SCALER)


def test_manager_keeps_earlier_attempts_until_it_has_two_checkpoints(workspace_root):
    attempts, saved_epochs = workspace_root / "attempts", []

    def save(attempt, epoch):
        manager = CheckpointManager(attempts.list_directory, attempts / attempt, saved_epochs.append)
        manager.save(capture_checkpoint(epoch))
        manager.wait()
        return [epoch for epoch, _ in manager.list_files()]

    assert [save("first", epoch) for epoch in (1, 2, 3)] == [[1], [2, 1], [3, 2]]
    assert [save("second", epoch) for epoch in (4, 5)] == [[4, 3, 2], [5, 4]]
    assert list(map(len, saved_epochs)) == [1, 2, 3, 4, 5]


def test_manager_loads_newest_intact_checkpoint_within_limit(workspace_root):
    manager = CheckpointManager(lambda: [workspace_root / "attempt"], workspace_root / "attempt")
    for epoch in (1, 2):
        manager.save(capture_checkpoint(epoch))
    manager.wait()
    assert [len(manager.load_latest(max_epoch).history) for max_epoch in (1, 9)] == [1, 2]
    manager.list_files()[0][1].write_bytes(b"damaged")
    assert len(manager.load_latest(9).history) == 1
    manager.delete_all()
    assert manager.load_latest(9) is None
