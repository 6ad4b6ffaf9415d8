import logging

import pytest

import reid
from tests.helpers import run_sweep_in_process, write_sweep


@pytest.fixture
def finished_sweep(tmp_path, workspace, capsys):
    file = write_sweep(tmp_path / "study.yaml")
    run_sweep_in_process(file, workspace)
    capsys.readouterr()
    return file


def test_package_logger_can_be_captured_and_silenced(finished_sweep, capsys, caplog):
    logger = logging.getLogger("reid")
    logger.addHandler(caplog.handler)
    try:
        reid.run_sweep(finished_sweep)
        assert any("0 to run" in message for message in caplog.messages)
        assert capsys.readouterr().err.count("0 to run") == 1

        with caplog.at_level(logging.ERROR, logger="reid"):
            reid.run_sweep(finished_sweep)
        assert capsys.readouterr() == ("", "")
    finally:
        logger.removeHandler(caplog.handler)
