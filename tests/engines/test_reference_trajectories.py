"""Stored cells are reused while `SEMANTICS` stays the same, so results must not change under it.

If this fails after a deliberate change, increment `SEMANTICS` and add a row. Never edit an old row.
"""

import pytest
from engine_helpers import ENGINES, FULL_CONTRACT_PLUGIN, get_final_rows

from saddlebench.engines.simulation import SEMANTICS

EXPECTED_BY_SEMANTICS = {
    1: [709.744784739, 2.51720989982, 2.28626973374, 2.23528301919, 2.87799674271, 1602656],
    2: [709.744784739, 2.51720989982, 2.28626973374, 2.23528301919, 2.87799674271, 1670432],
    3: [709.744784739, 2.51720989982, 2.28626973374, 2.23528301919, 2.87799674271, 1670432],
    4: [741.12209372, 2.08464478998, 2.95113632139, 1.89945845676, 2.8340585578, 1670432],
    5: [910.013459106, 2.08464478998, 2.95113632139, 1.89945845676, 2.8340585578, 2192160],
    6: [910.013459106, 2.08464478998, 2.95113632139, 1.89945845676, 2.8340585578, 2192160],
}


@pytest.mark.parametrize("engine", ENGINES)
def test_results_match_semantics_version(engine, run):
    results = run(
        algorithms="demanding",
        tasks=["bilinear[n=5,heterogeneity=0.2]", "bilinear[n=5,noise=finite-sum]"],
        plugins=FULL_CONTRACT_PLUGIN,
        participation=0.5,
        **{"steps": None, "local_steps": None, "rounds": 61, "calls": 9},
        engine=engine,
    )
    curves = results.curves.query("point != 'tail'")
    actual = [
        curves.duality_gap.sum(),
        *get_final_rows(results, "last").kkt_residual,
        curves.bytes_sent.sum(),
    ]
    assert actual == pytest.approx(EXPECTED_BY_SEMANTICS[SEMANTICS], rel=1e-9)
