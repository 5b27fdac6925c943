from benchmarks.soak import PROTOCOLS, run_soak_test


def test_a_short_soak():
    outcome = run_soak_test(seconds=2)
    assert outcome.errors == []
    assert outcome.completed_counts.keys() == PROTOCOLS.keys()
    assert outcome.disconnect_count
