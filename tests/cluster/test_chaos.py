"""A short form of benchmarks/chaos.py, with each kind of fault once."""

from benchmarks import chaos, faults


def test_every_episode_gets_one_right_result_and_nothing_is_left(tmp_path, s3):
    report = chaos.run(tmp_path, s3, seed=1, episodes=8, concurrency=4)
    assert report.problems == []
    assert (report.results, report.faults) == (8, dict.fromkeys(faults.KINDS, 1))
    assert report.retries
