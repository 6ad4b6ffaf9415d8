import shutil
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import reid
from reid.inference.model_card import format_model_card


def test_export_accepts_any_batch_and_image_size(trained, trial):
    assert trained["export"]["error"] < 1e-4
    files = sorted(Path("images").iterdir())[:7]
    session = onnxruntime.InferenceSession("exported.onnx")
    (actual,) = session.run(None, {"images": np.stack([Image.open(file) for file in files])})
    expected = reid.load_model(trial).embed(files)
    assert ((actual @ expected.T).argmax(1) == np.arange(7)).all()
    np.testing.assert_allclose(actual, expected, atol=5e-3)
    assert b"site-packages" not in Path("exported.onnx").read_bytes()


def test_model_card_lists_scores_and_validation_thresholds(trained):
    card = Path("exported.card.md").read_text()
    rows = {(row["split"], row["test_weather"]): row for row in trained["results"]}
    assert len(rows) == 4
    for (split, weather), row in rows.items():
        (line,) = (line for line in card.splitlines() if line.startswith(f"| `cars/{split}/{weather}`"))
        assert f"| {row['mAP']:.1f} |" in line
    clean, fog = (rows["validation", weather]["threshold_1pct"] for weather in ("clean", "fog"))
    assert f"| 1% | `cars/validation/fog` | {fog:.4f} | {fog - clean:+.4f} |" in card
    assert "| 1% | `cars/test" not in card


def test_model_card_finds_trial_of_copied_weight_file(trial, workspace):
    shutil.copy(*workspace.glob("trials/*/attempts/*/model.safetensors"), "copy.safetensors")
    assert "cars/test/fog" in format_model_card(reid.load_model("copy.safetensors").stored, "model.onnx", 96, 0)
