"""Every built-in method must compile to one graph per phase, also with its layers rewritten."""

from dataclasses import replace

import pytest
import torch

from reid.methods.registry import METHODS
from reid.models.rewrites.layers import REWRITES
from reid.training import forward_backward
from tests.training.methods import build_small_trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def compiled_graphs(monkeypatch):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: compile_function(function, backend=record_graph, fullgraph=True)
    )
    return graphs


def train_eager_and_compiled(name, cpu, **settings):
    runs = [list(build_small_trainer(name, replace(cpu, compiles=on), **settings).run_epochs()) for on in (False, True)]
    assert (runs[1][-1].execution, runs[1][-1].fallback) == ("compiled", None)
    return [[epoch.losses["total"] for epoch in epochs] for epochs in runs]


@pytest.mark.parametrize("name", METHODS)
def test_compiled_step_is_one_graph_per_phase_with_the_eager_losses(name, cpu, compiled_graphs):
    eager, compiled = train_eager_and_compiled(name, cpu, epochs=5 if name == "adasp" else 3)
    assert compiled == pytest.approx(eager)
    # AdaSP's backbone is frozen for the first fifth of the steps, and CLIP-ReID has two stages.
    assert len(compiled_graphs) == (2 if name in ("adasp", "clipreid_rn50", "clipreid_vit") else 1)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("adasp", {"backbone": "resnet50_ibn_a"}), ("msinet", {}), ("clipreid_vit", {"prompt_epochs": 0})],
)
def test_rewritten_layers_compile_without_graph_breaks(name, settings, cpu, compiled_graphs, monkeypatch):
    monkeypatch.setattr(forward_backward, "select_rewrites", lambda _: list(REWRITES))
    eager, compiled = train_eager_and_compiled(name, cpu, epochs=2, lr=0, image_size=64, **settings)
    assert compiled == pytest.approx(eager, rel=1e-3)
    (graph,) = compiled_graphs
    assert ("_sdpa_kernel" if name == "clipreid_vit" else "autograd_function_apply") in graph.code
