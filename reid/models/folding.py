"""Fold batch norm into the preceding convolution for inference, without changing any parameter."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

MAX_RELATIVE_ERROR = 1e-4  # Rounding stays far below this, and an invalid fold far above.


@contextmanager
def fold_batch_norms(network: nn.Module, run_probe: Callable[[], Tensor]) -> Iterator[int]:
    """Within the context, each `BatchNorm2d` that follows a `Conv2d` is computed by that convolution.

    Only the `forward` attributes of those modules are replaced, and they are restored on exit. Yields the number of
    folded pairs.

    Args:
        network: Any module in eval mode.
        run_probe: Runs `network` in float32 on a fixed input. One call finds the pairs, and a second verifies that the
            output is unchanged. If it differs, because other code reads a convolution's output, nothing is folded.
    """
    with ExitStack() as patches:
        with torch.no_grad():
            pairs, expected = _trace_pairs(network, run_probe)
            for conv, norm in pairs:
                statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
                weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
                # timm's BatchNormAct2d also applies the activation.
                forwards = {
                    conv: partial(conv._conv_forward, weight=weight, bias=bias),
                    norm: getattr(norm, "act", nn.Identity()),
                }
                for module, forward in forwards.items():
                    vars(module)["forward"] = forward
                    patches.callback(vars(module).pop, "forward")
            if pairs and not (run_probe() - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm():
                patches.close()
                pairs = []
        yield len(pairs)


def _trace_pairs(
    network: nn.Module, run_probe: Callable[[], Tensor]
) -> tuple[list[tuple[nn.Conv2d, nn.BatchNorm2d]], Tensor]:
    """Return the pairs in which the norm is only ever applied to the convolution's output, and the probe's result."""
    latest_outputs: dict[nn.Conv2d, ref[Tensor]] = {}
    producers: dict[nn.BatchNorm2d, set[nn.Conv2d | None]] = defaultdict(set)

    def record_output(conv: nn.Conv2d, _: tuple[Tensor, ...], output: Tensor) -> None:
        latest_outputs[conv] = ref(output)

    def record_input(norm: nn.BatchNorm2d, inputs: tuple[Tensor, ...]) -> None:
        producers[norm].add(next((conv for conv, output in latest_outputs.items() if output() is inputs[0]), None))

    with ExitStack() as hooks:
        for module in network.modules():
            if "forward" in vars(module):
                continue
            if type(module) is nn.Conv2d:
                hooks.enter_context(module.register_forward_hook(record_output))
            elif isinstance(module, nn.BatchNorm2d) and module.track_running_stats and not module.training:
                hooks.enter_context(module.register_forward_pre_hook(record_input))
        result = run_probe()
    norm_of_conv = {conv: norm for norm, convs in producers.items() for conv in convs if conv and len(convs) == 1}
    return list(norm_of_conv.items()), result
