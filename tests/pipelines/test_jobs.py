import math
import os
import random
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.scripts import ROOT, free_port, run_program, run_script

PIPELINES = ROOT / "pipelines"
SMALL_MODEL = ["--modules", "4", "--width", "16", "--batch-tokens", "1024", "--epochs", "2", "--save-every", "7"]

KILLER = """
import os, signal, sys
sys.path.insert(0, {pipelines!r})
import language_model

train_step, steps = language_model.train_step, 0

def step_or_die(*arguments):
    global steps
    steps += 1
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"], steps) == ("0", "{rank}", {step}):
        os.kill(os.getpid(), signal.SIGKILL)
    train_step(*arguments)

language_model.train_step = step_or_die
language_model.main()
"""


def figures(name, output):
    return [float(number) for number in re.findall(rf"{name} ([\d.]+)", output)]


def weights(folder):
    return torch.load(folder / "checkpoint.pt")["model"]


def test_a_killed_and_restarted_run_ends_with_the_weights_of_one_that_was_not(tmp_path):
    whole = run_script(PIPELINES / "language_model.py", "--folder", tmp_path / "whole", *SMALL_MODEL, ranks=2)
    losses, steps = figures("loss", whole), int(figures("step", whole)[-1])
    assert losses[1] < losses[0] < math.log(256)

    choice = random.Random(5)
    rank, step = choice.randrange(2), choice.randrange(9, steps)
    (tmp_path / "killer.py").write_text(KILLER.format(pipelines=str(PIPELINES), rank=rank, step=step))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    killed = subprocess.run(
        [*torchrun, tmp_path / "killer.py", "--folder", tmp_path / "killed", *SMALL_MODEL],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert killed.returncode == 0, killed.stderr
    assert step - 8 <= figures("after step", killed.stdout)[0] < step
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_the_classifier_learns_the_digits_and_tests_each_held_out_image_once(tmp_path):
    output = run_script(PIPELINES / "image_classifier.py", "--folder", tmp_path, "--epochs", 4, ranks=2)
    assert figures("test accuracy", output)[0] > 90
    assert "on 360 images" in output


def test_the_click_model_beats_the_base_rate_alone_on_its_default_log(tmp_path):
    output = run_script(PIPELINES / "click_model.py", "--folder", tmp_path, "--parts", 6)
    (loss,), (rate,) = figures("loss", output), figures("clicks", output)
    assert loss < 0.9 * -(rate * math.log(rate) + (1 - rate) * math.log(1 - rate))


def test_the_click_model_reads_a_url_in_time_order_and_normalises_over_all_ranks(tmp_path, bucket, monkeypatch):
    generator = np.random.default_rng(0)
    times, prices = generator.permutation(1000), np.sort(generator.normal(1e6, 3, 1000))
    missing = times % 10 == 0
    log = pa.table({"at": times, "label": times % 2, "price": pa.array(prices, mask=missing), "site": times % 7})
    (tmp_path / "log").mkdir()
    pq.write_table(log, tmp_path / "log/log.parquet", row_group_size=300)
    for name, option in ("ACCESS_KEY_ID", "key"), ("SECRET_ACCESS_KEY", "secret"), ("ENDPOINT_URL", "endpoint_url"):
        monkeypatch.setenv(f"AWS_{name}", bucket.options[option])
    monkeypatch.syspath_prepend(PIPELINES)
    arguments = ["--data", bucket.upload(tmp_path / "log"), "--time", "at", "--batch-size", "50", "--folder", tmp_path]

    def watched():
        import click_model

        def train_step(model, optimizer, batch, stats, step=click_model.train_step, **options):
            print(batch["at"].tolist(), file=sys.stderr)
            step(model, optimizer, batch, stats, **options)

        sys.argv[1:], click_model.train_step = map(str, arguments), train_step
        click_model.main()

    for rank, result in enumerate(run_program(watched, ranks=2)):
        assert result.status == 0, result.err
        steps = [line for line in result.err.splitlines() if re.fullmatch(r"\[[\d, ]+\]", line)]
        assert steps == [str(list(range(start + rank, start + 100, 2))) for start in range(0, 1000, 100)]
    assert weights(tmp_path)["mean"].item() == pytest.approx(prices[~missing].mean(), rel=1e-12)
    assert weights(tmp_path)["std"].item() == pytest.approx(prices[~missing].std())
