import grpc

from shardline_protos import HEARTBEAT_SECONDS
from shardline_router.scheduling.dispatcher import Dispatcher
from tests.rig.simulation import WEIGHTS, SimulatedGroup, capacity, sequence


def dispatcher_of(**groups):
    dispatcher = Dispatcher(recovery_timeout=1)
    for name, pages in groups.items():
        dispatcher.open(name, capacity(pages=pages, step_tokens=512), WEIGHTS)
    return dispatcher


def run(dispatcher, name, steps=1000):
    scheduler, group, outputs = dispatcher.schedulers[name], SimulatedGroup(), []
    for _ in range(steps):
        if step := scheduler.plan():
            outputs += dispatcher.apply(name, group.run(step.encode()))
    return outputs


def queues(dispatcher):
    return {name: len(scheduler.waiting) for name, scheduler in dispatcher.schedulers.items()}


def test_a_request_follows_its_cached_prefix_until_that_group_is_crowded():
    dispatcher = dispatcher_of(b=64)
    dispatcher.add(sequence([1] * 200))
    run(dispatcher, "b")
    dispatcher.open("a", capacity(), WEIGHTS)
    for _ in range(3):
        dispatcher.add(sequence([1] * 200))
    assert queues(dispatcher) == {"a": 0, "b": 3}
    for _ in range(9):
        dispatcher.add(sequence([1] * 200))
    assert queues(dispatcher) == {"a": 4, "b": 8}


def test_a_new_group_takes_its_share_of_the_queue():
    dispatcher = dispatcher_of(a=64)
    for n in range(10):
        dispatcher.add(sequence([n]))
    dispatcher.open("b", capacity(), WEIGHTS)
    assert queues(dispatcher) == {"a": 5, "b": 5}


def test_a_long_request_goes_to_a_group_that_can_finish_it():
    dispatcher = dispatcher_of(small=2, large=64)
    for _ in range(3):
        dispatcher.add(sequence([1], max_tokens=100))
    assert queues(dispatcher) == {"small": 0, "large": 3}


def test_streams_that_have_begun_move_ahead_of_those_that_have_not():
    dispatcher, begun, fresh = dispatcher_of(a=64), sequence([1], max_tokens=9), sequence([2])
    dispatcher.add(begun)
    run(dispatcher, "a", steps=2)
    dispatcher.open("b", capacity(), WEIGHTS)
    dispatcher.add(fresh)
    dispatcher.close("a", crashed=True)
    assert list(dispatcher.schedulers["b"].waiting) == [begun, fresh]


def test_once_an_outage_has_outlasted_the_timeout_new_requests_do_not_wait_it_out_again():
    dispatcher, early, late = dispatcher_of(), sequence([1]), sequence([2])
    dispatcher.add(early)
    for _ in range(int(1 / HEARTBEAT_SECONDS)):
        dispatcher.heartbeat()
    assert not dispatcher.failures
    dispatcher.add(late)
    dispatcher.heartbeat()
    failed = [(each, error.code) for each, error in dispatcher.failures]
    assert failed == [(early, grpc.StatusCode.UNAVAILABLE), (late, grpc.StatusCode.UNAVAILABLE)]


def test_a_prompt_that_no_cache_can_hold_is_refused_as_past_the_context():
    dispatcher = dispatcher_of(a=2)
    dispatcher.add(sequence([1] * 32))
    [(_, error)] = dispatcher.failures
    assert error.reason == "context_length_exceeded"
    assert str(error).endswith(
        "This model's maximum context length is 32 tokens (context_length_exceeded)"
    )


def test_an_urgent_sequence_is_still_first_after_an_outage():
    dispatcher, begun, urgent = dispatcher_of(a=64), sequence([1], 99), sequence([2], priority=-1)
    dispatcher.add(begun)
    run(dispatcher, "a", steps=1)
    dispatcher.close("a", crashed=True)
    dispatcher.add(urgent)
    dispatcher.open("a", capacity(), WEIGHTS)
    assert list(dispatcher.schedulers["a"].waiting) == [urgent, begun]


def test_deaths_while_recomputing_are_weak_evidence_but_not_endless():
    dispatcher, replayed, deaths = dispatcher_of(a=64), sequence([1] * 200, max_tokens=9), 0
    dispatcher.add(replayed)
    run(dispatcher, "a", steps=1)
    while not dispatcher.failures and deaths < 100:
        dispatcher.schedulers["a"].plan()
        dispatcher.close("a", crashed=True)
        dispatcher.open("a", capacity(step_tokens=32), WEIGHTS)
        deaths += 1
    assert deaths == 1 + 12


def test_a_stream_that_outgrows_a_smaller_group_waits_for_a_larger_one():
    dispatcher, stream = dispatcher_of(large=64, small=2), sequence([1], max_tokens=100)
    dispatcher.add(stream)
    outputs = run(dispatcher, "large", steps=5)
    dispatcher.close("large", crashed=True)
    outputs += run(dispatcher, "small")
    dispatcher.add(sequence([2] * 50))  # too long for the small group, but the other may return
    assert (len(stream.tokens), dispatcher.waiting, dispatcher.failures) == (32, 2, [])
    dispatcher.open("large", capacity(), WEIGHTS)
    outputs += run(dispatcher, "large")
    endings = [bool(output.finish_reason) for output in outputs if output.sequence is stream]
    assert endings == [False] * 99 + [True]


def long_stream(dispatcher, group, steps=3):
    """Two full steps' worth of tokens."""
    dispatcher.add(stream := sequence([1] * 1100, max_tokens=99))
    run(dispatcher, group, steps)
    return stream


def reopen(dispatcher, group):
    dispatcher.open(group, capacity(pages=99, step_tokens=512), WEIGHTS, True, True)
    return dispatcher.schedulers[group]


def test_a_long_stream_waits_for_its_cache_about_as_long_as_computing_it_would_take():
    for heartbeats, expected in [(2, {"a": 1, "b": 0}), (3, {"a": 0, "b": 1})]:
        dispatcher = Dispatcher(recovery_timeout=120)
        reopen(dispatcher, "a")
        stream = long_stream(dispatcher, "a")
        reopen(dispatcher, "b")
        dispatcher.close("a", crashed=True)
        for _ in range(heartbeats):
            dispatcher.heartbeat()
        assert dispatcher.waiting == 1
        assert reopen(dispatcher, "a").cache.cached_pages(stream) == 68
        assert queues(dispatcher) == expected


def test_a_stream_that_is_cancelled_while_it_waits_for_its_cache_is_gone():
    dispatcher = dispatcher_of(a=99)
    stream = long_stream(dispatcher, "a")
    dispatcher.close("a", crashed=True)
    dispatcher.remove(stream)
    assert (dispatcher.waiting, [*reopen(dispatcher, "a").waiting]) == (0, [])


def test_a_kept_cache_is_dropped_once_shards_have_died_on_it_twice_and_got_no_further():
    dispatcher = dispatcher_of(a=99)
    stream, cached = long_stream(dispatcher, "a"), []
    for _ in range(3):
        dispatcher.schedulers["a"].plan()
        dispatcher.close("a", crashed=True)
        cached.append(reopen(dispatcher, "a").cache.cached_pages(stream))
    assert cached == [68, 68, 0]


def test_a_kept_cache_lasts_through_any_number_of_deaths_with_progress_between():
    dispatcher, group = dispatcher_of(), SimulatedGroup()
    dispatcher.add(sequence([1] * 400, max_tokens=99))
    for _ in range(9):
        scheduler = reopen(dispatcher, "a")
        dispatcher.apply("a", group.run(scheduler.plan().encode()))
        assert (scheduler.recomputed, bool(scheduler.plan())) == (0, True)
        dispatcher.close("a", crashed=True)
