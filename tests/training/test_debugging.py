import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from reid.training import debugging
from tests.helpers import TINY, format_set_options, run_cli, run_cli_subprocess, save_image, write_csv

SQRT_METHOD = """
from reid.methods.baseline import Baseline


class Pairs(Baseline):
    def losses(self, images, labels):
        features = self.embed(images)
        distances = (features[:, None] - features).square().sum(2).sqrt()
        return super().losses(images, labels) | {"pair": distances.mean()}
"""


def run_train(*options, dataset="synthetic", method="baseline", **settings):
    return run_cli(
        "train", f"--dataset={dataset}", f"--method={method}", *options, *format_set_options(TINY | settings)
    )


def test_show_batch_draws_each_image_above_its_own_labels(tmp_path, workspace, monkeypatch):
    colors = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
    rows = []
    for identity, color in colors.items():
        for index, camera in enumerate(("north", "south")):
            Image.new("RGB", (20 + index, 20), color).save(f"{identity}-{camera}.png")
            rows.append({"path": f"{identity}-{camera}.png", "identity": identity, "camera": camera, "split": "train"})
    for camera, split in (("north", "query"), ("south", "gallery")):
        rows.append({"path": save_image(Path(f"{split}.png")), "identity": "test", "camera": camera, "split": split})
    run_cli("data", "import", write_csv(tmp_path / "cars.csv", rows), "--name=cars").check()
    captions, draw_text = [], ImageDraw.ImageDraw.text

    def record_caption(draw, position, text, *arguments, **options):
        captions.append(text.split("\n"))
        with monkeypatch.context() as patch:  # Pillow calls `text` again for each line.
            patch.setattr(ImageDraw.ImageDraw, "text", draw_text)
            draw_text(draw, position, text, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_caption)
    run_train("--show-batch=batch.png", dataset="cars").check()

    sheet, side, gap = np.array(Image.open("batch.png")), debugging.TILE_SIDE, debugging.GAP
    assert len(captions) == 16
    assert {(camera, weather) for _, camera, weather in captions} == {
        (f"camera {name}", "clean") for name in ("north", "south")
    }
    for column, (identity, _, _) in enumerate(captions[:8]):
        tile = sheet[gap : gap + side, gap + column * (side + gap) :][:, :side]
        assert (tile == colors[identity.removeprefix("identity ")]).all(
            2
        ).mean() > 0.3  # The rest is shifted or erased.
    assert not (workspace / "trials").exists()
    assert "--overwrite" in run_train("--show-batch=batch.png", dataset="cars").user_error


def test_overfit_batch_drives_the_loss_down(workspace):
    losses = run_train("--overfit-batch", "--max-steps=30", "--json", lr=0.01).json["losses"]
    assert len(losses) == 30
    assert losses[-1]["triplet"] < 0.05 * losses[0]["triplet"]
    assert not (workspace / "trials").exists()


def test_profile_writes_a_trace_and_times_each_phase(workspace):
    seconds = run_train("--profile=trace.json", "--max-steps=2", "--json").json["step_seconds"]
    assert list(seconds) == ["input", "forward", "backward", "optimizer"]
    assert min(seconds.values()) > 0
    names = [event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]]
    assert [names.count(phase) for phase in seconds] == [2] * 4
    assert not (workspace / "trials").exists()


@pytest.mark.slow
def test_profile_on_cpu_logs_no_gpu_error():
    options = ("--dataset=synthetic", "--method=baseline", "--device=cpu", *format_set_options(TINY))
    result = run_cli_subprocess("train", "--profile=trace.json", *options, KINETO_LOG_LEVEL=None).check()
    assert "ERROR" not in result.err


@pytest.mark.parametrize("options", [(), ("--overfit-batch",)])
def test_train_names_the_loss_and_the_users_line_of_a_non_finite_gradient(options):
    Path("pairs.py").write_text(SQRT_METHOD)
    result = run_train(*options, method="pairs.py")
    assert result.code == 1
    assert "The gradient of the loss 'pair' was not finite at step 1" in result.err
    assert "SqrtBackward0 at pairs.py, line 8: `distances = " in result.err
