"""Tests the GPU code paths with values: the device `cpu:0` stands in for a GPU, without CUDA graphs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from engine_helpers import assert_same_points, make_job, simulate_job
from module_tasks import StatefulTask

import saddlebench as sb
from saddlebench.commands.runner import Runner
from saddlebench.engines import batched, devices, eager
from saddlebench.engines import job as job_module
from saddlebench.engines.cuda_graphs import StaticInputs
from saddlebench.planning import batch_planner, engine_timing


@pytest.fixture
def mock_gpu(monkeypatch):
    gpu = SimpleNamespace(total_memory=2**30, upload_count=0)

    def count_upload(device, tensor):
        gpu.upload_count += device != "cpu"
        return tensor

    monkeypatch.setattr(batch_planner, "resolve_device", lambda name: name if name == "cpu" else "cpu:0")
    monkeypatch.setattr(job_module, "use_device", torch.device)
    monkeypatch.setattr(batched, "CudaGraphFunction", lambda function, examples: function)
    monkeypatch.setattr(batched, "copy_to_device", count_upload)
    monkeypatch.setattr(eager, "copy_to_device", lambda device, tensor: tensor)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "mock")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    return gpu


@pytest.fixture
def plan_batches(monkeypatch):
    """Returns a function that plans `sb.estimate`'s batches."""
    planned, prepare_batches = [], Runner.prepare_batches

    class PlanComplete(BaseException):
        pass

    def record_batches(self, cells):
        planned[:] = prepare_batches(self, cells)
        raise PlanComplete

    def get_batches(**request):
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "prepare_batches", record_batches)
            with pytest.raises(PlanComplete):
                sb.estimate(algorithms="local-sgda", **request)
        return planned

    return get_batches


@pytest.mark.parametrize("stragglers", [None, "random"])
def test_noise_blocks_change_no_result(stragglers, mock_gpu, monkeypatch):
    job = replace(make_job("local-sgda", local_steps=8, rounds=2), stragglers=stragglers)
    expected, upload_counts = simulate_job(job, "batched")[0], []
    for block_bytes in (1, 1000, 2**20):
        monkeypatch.setattr(batched, "_MAX_NOISE_BLOCK_BYTES", block_bytes)
        mock_gpu.upload_count = 0
        assert_same_points(simulate_job(replace(job, device="cpu:0"), "batched")[0], expected, tolerance=0)
        upload_counts.append(mock_gpu.upload_count)
    assert upload_counts[0] > upload_counts[1] > upload_counts[2] == upload_counts[0] - 2 * 7


def test_repeated_argument_is_copied_once():
    constant, inputs = torch.ones(2), StaticInputs([torch.zeros(2), torch.zeros(2)])
    for value in range(3):
        inputs.load_arguments([constant, torch.full((2,), float(value))])
        assert [tensor[0].item() for tensor in inputs.tensors] == [1, value]
    assert [tensor._version for tensor in inputs.tensors] == [1, 3]


@pytest.mark.slow
def test_only_explicit_cuda_moves_a_large_game(mock_gpu, plan_batches, run, monkeypatch):
    monkeypatch.setattr(devices, "_MIN_GPU_COORDINATES", 8)
    # Only the CPU compiles its graphs, which changes their rounding.
    monkeypatch.setattr("saddlebench.engines.batched.compile_verified_graph", lambda *_: None)
    for size, device, expected in ((4, "cuda", "cpu:0"), (4, "auto", "cpu"), (3, "cuda", "cpu")):
        assert plan_batches(tasks=f"bilinear[n={size}]", device=device)[0].job.device == expected
    request = {"algorithms": "local-sgda", "tasks": "bilinear[n=4]", "engine": "batched"}
    on_gpu, on_cpu = (run(**request, device=device, out=device).cells[0] for device in ("cuda", "cpu"))
    assert on_gpu.record.provenance["gpu"] == "mock"
    assert on_gpu.record.certified_seeds
    assert on_gpu.curves.equals(on_cpu.curves)


@pytest.mark.slow
def test_large_network_is_batched_if_faster_and_within_memory(mock_gpu, plan_batches, monkeypatch):
    monkeypatch.setattr(job_module, "_EXPENSIVE_ORACLE_FLOPS", 0)
    monkeypatch.setattr(engine_timing, "_MIN_ORACLE_CALLS", 0)
    measure_round_seconds, seconds = engine_timing.measure_round_seconds, {"concurrent": 1.0, "batched": 0.9}
    monkeypatch.setattr(engine_timing, "measure_round_seconds", lambda batch: seconds[batch.engine.name])
    task = sb.register_task("stateful")(StatefulTask)
    request = {"tasks": task, "seeds": 4, "workers": 2, "steps": 10, "local_steps": 1}
    assert plan_batches(**request)[0].engine.name == "concurrent"
    seconds["batched"] = 0.5
    (batch,) = plan_batches(**request)
    assert (batch.engine.name, batch.seeds_per_batch) == ("batched", 4)
    mock_gpu.total_memory = 4 * 2 * batch.engine.bytes_per_seed
    (batch,) = plan_batches(**request)
    assert batch.seeds_per_batch == 2
    assert 0 < measure_round_seconds(batch) < 10


@pytest.mark.parametrize("command", ["rates", "check"])
def test_rates_and_check_validate_device(command, cli):
    result = cli(f"{command} -a local-sgda --device cuda:99")
    assert result.exit_code == 2
    assert "device=cuda:99" in result.output
