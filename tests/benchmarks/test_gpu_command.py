"""`python -m benchmarks.gpu`, on the CPU with a small suite."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import saddlebench as sb

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SUITE = """
algorithms = ["local-adam"]
tasks = ["wgan[width=4,batch=4,samples=100]"]
workers = 2
rounds = 2
calls = 2
seeds = 2
trials = 2
tuning_seeds = 1
"""
TESTS = """
import time
from pathlib import Path

DIRECTORY = Path(__file__).parent

def test_first():
    with (DIRECTORY / "calls.txt").open("a") as file:
        file.write("x")

def test_second():
    while (DIRECTORY / "blocked").exists():
        time.sleep(0.1)
    assert not (DIRECTORY / "failing").exists()
"""


@pytest.fixture
def run_command(tmp_path):
    (tmp_path / "small.toml").write_text(SUITE)
    (tmp_path / "test_small.py").write_text(TESTS)
    paths = {"archive": "gpu.zip", "suite": "small.toml", "tests": "test_small.py", "out": "out", "results": "results"}
    options = [f"--{option}={tmp_path / name}" for option, name in paths.items()]

    def run_command(*arguments):
        command = [sys.executable, "-m", "benchmarks.gpu", "--device=cpu", "--jobs=1", *options, *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    return run_command


def test_run_resumes_from_archive_and_merges(run_command, tmp_path):
    (tmp_path / "blocked").touch()
    interrupted = run_command("run", "--timeout=2", "--stages", "tests", "suite")
    assert (interrupted.returncode, "suite: not started" in interrupted.stdout) == (75, True)

    (tmp_path / "blocked").rename(tmp_path / "failing")
    failed = run_command("run", "--stages", "tests", "suite")
    assert failed.returncode == 1
    assert "tests: failed\nsuite: finished" in failed.stdout
    expected_calls = (tmp_path / "calls.txt").read_text()
    expected_curves = sb.load(tmp_path / "out/suite").cells[0].curves

    shutil.rmtree(tmp_path / "out")
    (tmp_path / "failing").unlink()
    assert run_command("run", "--stages", "tests", "suite").returncode == 0
    assert (tmp_path / "calls.txt").read_text() == expected_calls

    assert run_command("merge").returncode == 0
    assert "2 passed, 0 failed, 0 skipped" in (tmp_path / "results/small/gpu.md").read_text()
    (cell,) = sb.load(tmp_path / "results/small").cells
    actual, expected = (frame.fid[frame.point == cell.record.ranked_point] for frame in (cell.curves, expected_curves))
    assert actual.iloc[-1] == expected.iloc[-1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a CUDA device is available")
def test_missing_gpu_is_not_recorded_as_failure(run_command, tmp_path):
    result = run_command("run", "--device=cuda")
    assert (result.returncode, "needs a CUDA GPU" in result.stderr) == (2, True)
    assert not (tmp_path / "out/stages.json").exists()


def test_merge_rejects_missing_archive(run_command):
    result = run_command("merge")
    assert (result.returncode, "cannot extract" in result.stderr) == (1, True)
