from types import SimpleNamespace

import pytest

from twinpod_engine.device import clock


@pytest.fixture
def age(monkeypatch):
    """Queue, pass and wait for a mark at these times. The GPU's clock may be `ahead`."""
    host, device_clock = SimpleNamespace(now=0), clock.DeviceClock()
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: host.now))

    def age(queued, passed, waited, ahead=0):
        host.now = waited
        event = SimpleNamespace(
            stamp=passed + ahead,
            query=lambda: passed <= host.now,
            synchronize=lambda: setattr(host, "now", max(host.now, passed)),
            elapsed_time=lambda later: 1000 * (later.stamp - passed - ahead),
        )
        return device_clock.wait(clock.Mark(event, queued))

    return age


def test_a_mark_that_the_host_was_late_for_is_dated_from_the_one_before(age):
    assert [age(0, 5, 1), age(2, 8, 11), age(9, 12, 14), age(13, 20, 15)] == [0, 3, 2, 0]


@pytest.mark.parametrize(("ahead", "expected"), [(100, 0), (-100, 4)])
def test_drift_cannot_date_a_mark_before_it_was_queued_or_after_it_is_read(age, ahead, expected):
    age(0, 5, 1)
    assert age(7, 8, 11, ahead) == expected
