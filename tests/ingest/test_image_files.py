import logging
import os

import pytest

from reid.errors import UserError
from reid.ingest.image_files import find_images, scan_valid_images
from tests.helpers import create_image, run_cli, save_image


def test_find_images_reads_jfif_and_avif_and_names_other_files(tmp_path, caplog, monkeypatch):
    for name, image_format in {"a.jfif": "JPEG", "b.AVIF": "AVIF", "c.ppm": "PPM", "no_suffix": "JPEG"}.items():
        create_image(name).save(tmp_path / name, image_format)
    monkeypatch.setattr(logging.getLogger("reid"), "propagate", True)
    root, names = find_images(tmp_path)
    assert names == ["a.jfif", "b.AVIF", "c.ppm"]
    assert [(image.width, image.height) for image in scan_valid_images(root, names)] == [(24, 20)] * 3
    assert "Left out 1 files that have no image suffix: no_suffix" in caplog.text


@pytest.mark.parametrize(("name", "image_format", "cause"), [("a.gif", "GIF", "not a JPEG"), ("a.dng", "TIFF", "raw")])
def test_scan_valid_images_rejects_unsupported_format(tmp_path, name, image_format, cause):
    create_image(name).save(tmp_path / name, image_format)
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        list(scan_valid_images(*find_images(tmp_path)))


def test_import_names_and_skips_files_that_are_not_utf8(tmp_path):
    for vehicle in [*"abcde", os.fsdecode(b"citro\xebn")]:
        for name in ("0.jpg", "1.jpg"):
            save_image(tmp_path / "crops" / vehicle / name, ascii((vehicle, name)))
    (tmp_path / "crops" / os.fsdecode(b"a/r\xe9sum\xe9.txt")).touch()
    command = ("data", "import", tmp_path / "crops", "--name", "own", "--json")
    assert r"citro\xebn/0.jpg: named with bytes that are not UTF-8" in run_cli(*command).user_error
    summary = run_cli(*command, "--skip-bad").json
    assert list(summary["skipped"]) == [r"citro\xebn/0.jpg", r"citro\xebn/1.jpg"]
    assert r"a/r\xe9sum\xe9.txt" in summary["notes"][0]
    with pytest.raises(UserError, match="not UTF-8"):
        list(scan_valid_images(*find_images(tmp_path / "crops")))
