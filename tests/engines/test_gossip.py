"""Decentralized runs, against a numpy implementation with a dense mixing matrix."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from engine_helpers import REPOSITORY, assert_same_points, get_final_rows, make_job, simulate_job
from numpy_references import NoisyGame, project_to_box

import saddlebench as sb
from saddlebench.algorithms.local_sgda import LocalSGDA
from saddlebench.engines.mixing import build_mixing_table
from saddlebench.schema.cell_spec import Topology

ENGINES = ["eager", "batched"]
GAME = "bilinear[n=3,sigma=0.5,heterogeneity=0.3]"
# A triangle with one more node attached, so the degrees are 2, 2, 3 and 1.
IRREGULAR_GRAPH = Topology(name="irregular", edges=((0, 1), (0, 2), (1, 2), (2, 3)))
IRREGULAR_WEIGHTS = np.array([[5, 4, 3, 0], [4, 5, 3, 0], [3, 3, 3, 3], [0, 0, 3, 9]]) / 12


@pytest.mark.parametrize("engine", [*ENGINES, "fused"])
@pytest.mark.parametrize("stragglers", [None, "fixed"])
def test_gossip_matches_reference_trajectory_and_cost(engine, stragglers):
    job = replace(make_job("local-sgda[lr=0.1]", GAME, workers=4), topology=IRREGULAR_GRAPH, stragglers=stragglers)
    game, z = NoisyGame(job, 5), np.zeros((4, 6))
    for _ in range(job.rounds):
        for worker in range(4):
            for _ in range(worker + 1 if stragglers else 4):
                z[worker] = project_to_box(z[worker] - 0.1 * game.call_oracle(worker, z[worker]))
        z = IRREGULAR_WEIGHTS @ z
    calls = job.rounds * (10 if stragglers else 16)
    expected = {"last": z.mean(0), "spent": [job.rounds, calls, job.rounds * 8 * 48, 0]}
    assert_same_points(simulate_job(job, engine, seed=5)[0], expected)


@pytest.mark.parametrize("algorithm", ["local-adaseg", "local-adam[average_moments=true]", "momentum-local-sgda-plus"])
def test_complete_graph_equals_the_server(algorithm):
    job = make_job(algorithm, GAME)
    actual = simulate_job(replace(job, topology=Topology(name="complete")), "batched")[0]
    assert_same_points(actual, simulate_job(job)[0], at_any_cost=True)


@pytest.mark.parametrize("algorithm", ["local-adaseg", "gt-gda", "gossip-extragradient", "mb-ump"])
def test_fused_gossip_matches_eager_with_several_collectives(algorithm):
    job = replace(make_job(algorithm, GAME, workers=6), topology=Topology(name="ring"))
    assert_same_points(simulate_job(job, "fused", beside=range(1, 6))[0], simulate_job(job)[0])


@pytest.mark.parametrize(
    ("name", "workers", "expected"),
    [
        ("ring", 8, 2 / 3 * (1 - math.cos(2 * math.pi / 8))),
        ("ring", 3000, 2 / 3 * (1 - math.cos(2 * math.pi / 3000))),
        ("torus", 16, 2 / 5),
        ("complete", 5, 1),
    ],
)
def test_spectral_gap_matches_closed_form(name, workers, expected):
    assert build_mixing_table(Topology(name=name), workers).compute_spectral_gap() == pytest.approx(expected)


@pytest.mark.slow
def test_plain_gossip_stalls_on_a_ring_and_gradient_tracking_converges(run):
    results = run(
        algorithms=["local-sgda[lr=0.05]", "my-gradient-tracking"],
        plugins=REPOSITORY / "docs/examples/my_gradient_tracking.py",
        tasks="quadratic[n=3,sigma=0,heterogeneity=0.5]",
        **{"topology": "ring", "workers": 8, "steps": 4000, "local_steps": 1, "point": "last", "controls": False},
    )
    errors = get_final_rows(results, "last").groupby("algorithm")[["kkt_residual", "consensus_error"]].max()
    assert (errors.loc["my-gradient-tracking"] < 1e-10).all()
    assert (errors.loc["local-sgda"] > 1e-4).all()
    assert set(sb.replay("out", plugins=REPOSITORY / "docs/examples/my_gradient_tracking.py").outcome) == {"same"}


@pytest.mark.parametrize(
    "text",
    [
        "0 1 {}\n0 2 {}\n1.0 2.000e+00\n2 3\n",
        '\ufeffsource;target\r\n"1";"2"\r\n3;1\r\n\r\n2;3 # a comment\r\n3;4\r\n2;1\r\n',
    ],
)
def test_edge_list_defines_graph_and_wall_time(text, run, tmp_path):
    (tmp_path / "graph.csv").write_bytes(text.encode())
    results = run(algorithms="local-sgda", topology="graph.csv", engine="eager", seeds=1)
    assert results.cells[0].record.specification.setting.topology.edges == IRREGULAR_GRAPH.edges
    # In each of 4 rounds, the node of degree 3 sends and receives 3 messages of 48 bytes.
    seconds = results.wall_times(latency_ms=0, bandwidth_mbit=8e-6, call_ms=0).seconds[0]
    assert seconds == pytest.approx(4 * 6 * 48)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topology": "torus", "workers": 7}, "not a product"),
        ({"topology": "random"}, "too few"),
        ({"topology": "ring", "participation": 0.5}, "full participation"),
        ({"topology": "ring", "algorithms": "sagda"}, "needs a server"),
        ({"topology": "rign"}, "is not ring, torus"),
        ({"topology": "disconnected.txt"}, "not connected"),
        ({"topology": "disconnected.txt", "workers": 5}, "has 4 nodes"),
        ({"topology": "error.csv"}, "line 2: should have two"),
        ({"topology": "weighted.txt"}, "line 1: should have two"),
    ],
)
def test_rejects_impossible_topology_before_running(settings, message, run, write, tmp_path):
    write("disconnected.txt", "0 1\n2 3\n")
    write("error.csv", "0,1\n#N/A,2\n")
    write("weighted.txt", "0 1 0.5\n")
    with pytest.raises(sb.InputError, match=message):
        run(**{"algorithms": "local-sgda", **settings})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("engine", ENGINES)
def test_all_gather_stacks_active_workers_in_index_order(engine):
    class GatheringSGDA(LocalSGDA):
        def sync(self, game, state):
            indices, points = game.all_gather((game.worker_index, state.z))
            is_sorted = (indices[1:] > indices[:-1]).all() & ((indices == game.worker_index).any() == game.active)
            return state._replace(z=torch.where(is_sorted, points.mean(0), torch.nan))

    actual, cost = simulate_job(make_job(GatheringSGDA(lr=0.1), GAME, workers=5, active=3), engine)
    expected = simulate_job(make_job("local-sgda[lr=0.1]", GAME, workers=5, active=3))[0]
    assert_same_points(actual, expected, at_any_cost=True)
    assert (cost.bytes_up, cost.bytes_down) == (5 * 3 * 56, 5 * 3 * 2 * 56)
