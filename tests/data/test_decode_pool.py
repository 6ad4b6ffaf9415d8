import multiprocessing
import os
from concurrent.futures import wait

import numpy as np
import psutil
import pytest
import torch

from reid.data import decode_pool
from reid.data.codec import decode_augmented, decode_resized
from reid.data.images import InvalidImageError, encode_png
from tests.helpers import create_image, wait_until

IMAGES = [encode_png(create_image(index)) for index in range(8)]


def test_pool_gives_the_same_results_in_processes_and_survives_their_crash(monkeypatch, capsys):
    pool = decode_pool.DecodeWorkerPool(2)

    def decode_batch():
        pixels, rng = pool(decode_augmented, IMAGES, 16, "bicubic", [], 0.5, np.random.default_rng(0))
        return pixels.tolist(), rng.random()

    expected, initial_children = decode_batch(), set(psutil.Process().children())
    assert pool(os.getpid) == os.getpid()
    assert set(psutil.Process().children()) == initial_children

    monkeypatch.setattr(decode_pool, "START_AFTER_SECONDS", 0)
    pool(os.getpid)
    assert set(psutil.Process().children()) > initial_children
    wait(pool.start())
    assert decode_batch() == expected
    assert pool(torch.get_num_threads) == 1

    with pytest.raises(InvalidImageError, match="cut off"):
        pool(decode_resized, [IMAGES[0][:60]], 16, "bilinear")
    worker_pid = pool(os.getpid)
    assert worker_pid != os.getpid()

    psutil.Process(worker_pid).kill()
    wait_until(lambda: not psutil.pid_exists(worker_pid))
    assert [decode_batch(), decode_batch()] == [expected] * 2
    assert pool(os.getpid) == os.getpid()
    assert capsys.readouterr().err.count("Decoding in threads") == 1


def test_pool_uses_threads_where_no_process_can_start(monkeypatch, capsys):
    monkeypatch.setattr(decode_pool, "START_AFTER_SECONDS", 0)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)  # As in a user's own pool.
    pool = decode_pool.DecodeWorkerPool(2)
    assert [pool(os.getpid) for _ in range(3)] == [os.getpid()] * 3
    assert capsys.readouterr().err.count("Decoding in threads") == 1


def _start_and_return():
    wait(decode_pool._get_shared_pool(2).start())


@pytest.mark.slow
def test_pool_does_not_block_the_exit_of_a_multiprocessing_child():
    process = multiprocessing.get_context("fork").Process(target=_start_and_return)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
