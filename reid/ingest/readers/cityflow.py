"""Reads CityFlow-ReID (AI City Challenge), which has VeRi-776's directories but numbered images."""

import re
from pathlib import Path
from xml.etree import ElementTree

from reid.data.manifest import DatasetManifest, ImageAnnotation, read_label_text
from reid.errors import UserError
from reid.ingest.file_listing import format_skipped_files, list_files_recursively

LABEL_FILE_NAME = "train_label.xml"


def is_cityflow(root: Path) -> bool:
    has_numbered_images = any(file.stem.isdigit() for file in root.glob("image_train/*.jpg"))
    # UAV-VeID has a directory of that name too, but no `image_test`.
    return has_numbered_images and ((root / LABEL_FILE_NAME).is_file() or (root / "image_test").is_dir())


def read_cityflow(root: Path) -> DatasetManifest:
    file = root / LABEL_FILE_NAME
    # The file declares gb2312, which the parser supports only in decoded text. The labels themselves are ASCII.
    text = read_label_text(file, errors="replace")
    try:
        items = [item.attrib for item in ElementTree.fromstring(text.lstrip()).iter("Item")]
        train = [
            ImageAnnotation(
                f"image_train/{item['imageName']}", item["vehicleID"], re.sub("^c0*(?=.)", "", item["cameraID"])
            )
            for item in items
        ]
    except ElementTree.ParseError as error:
        raise UserError(f"{file} is not valid XML: {error}.") from None
    except KeyError as error:
        raise UserError(f"An Item in {file} has no attribute {error}.") from None
    if not train:
        raise UserError(f"{file} has no Item elements.")
    files = {f"image_train/{name}" for name in list_files_recursively(root / "image_train")}
    notes = [
        "CityFlow's test identities are withheld by its owners, so its test images cannot be scored and were not "
        "imported. --holdout 0.2 makes a labeled split from a fifth of the training identities.",
        *format_skipped_files(sorted(files - {entry.name for entry in train}), f"that {LABEL_FILE_NAME} does not list"),
    ]
    return DatasetManifest(root, train, is_benchmark=True, notes=notes)
