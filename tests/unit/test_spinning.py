"""An input is polled through short pauses, and no longer than it must be otherwise."""

import pytest

from gpuferryd.runtime import poller


def spins(monkeypatch, times, shortest=2, cores_to_spare=True):
    """For how long an input is polled after news at each of these times."""
    monkeypatch.setattr(poller, "YIELD_EVERY", float(cores_to_spare))
    monkeypatch.setattr(poller, "perf_counter", iter(times).__next__)
    spin = poller.Spin(shortest, 50)
    return [spin.renew() - now for now in times]


def test_a_short_pause_lengthens_the_spin_and_a_long_one_undoes_that(monkeypatch):
    assert spins(monkeypatch, [100, 101, 121, 141, 186, 300]) == [2, 2, 40, 40, 50, 2]


@pytest.mark.parametrize(("shortest", "cores_to_spare"), [(0, True), (2, False)])
def test_it_stays_short_if_turned_off_or_with_few_cores(monkeypatch, shortest, cores_to_spare):
    assert spins(monkeypatch, [100, 120, 140], shortest, cores_to_spare) == [shortest] * 3
