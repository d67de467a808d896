from rollbackd.health.life import Life
from rollbackd.policy.load import parse_policy


def life(armed=False, **detect):
    return Life(parse_policy({"detect": detect}, "test"), 0, armed)


def beat(life, *times):
    for time in times:
        life.heartbeat(time, time)
    return life


def test_an_agent_that_never_sent_a_heartbeat_cannot_hang():
    assert life().hang(1e6) is None


def test_the_first_heartbeat_arms_the_detector_and_ends_the_time_to_start_in():
    assert beat(life(), 5).hang(35) is None
    assert beat(life(), 5).hang(36) == "no heartbeat for 30s"


def test_an_armed_agent_gets_the_startup_timeout_for_its_first_heartbeat():
    for armed in (life(armed=True), life(heartbeatTimeout="1s")):
        assert (armed.hang(300), armed.hang(301)) == (None, "no heartbeat for 5m")


def test_time_that_the_sidecar_was_away_does_not_count():
    away = beat(life(), 10)
    away.excuse(60, 80)
    assert (away.hang(100), away.hang(101)) == (None, "no heartbeat for 30s")


def test_without_heartbeats_uptime_promotes():
    running = life()
    running.add_candidate(1, 10)
    running.seen_running(39)
    assert (running.promote(), running.confirmed) == ((), True)
    running.seen_running(40)
    assert (running.promote(), running.promote()) == ((1,), ())


def test_with_heartbeats_uptime_proves_nothing():
    beating = beat(life(), 1, 39)
    beating.add_candidate(1, 10)
    beating.seen_running(100)
    assert beating.promote() == ()
    assert beat(beating, 40).promote() == (1,)


def test_one_heartbeat_confirms_nothing_however_late():
    assert not beat(life(armed=True), 100).confirmed
    assert beat(life(armed=True), 100, 130).confirmed


def test_a_heartbeat_that_was_noticed_late_is_not_counted_as_late():
    noticed = beat(life(), 1)
    noticed.heartbeat(2, 100)
    assert (noticed.confirmed, noticed.hang(120)) == (False, None)
