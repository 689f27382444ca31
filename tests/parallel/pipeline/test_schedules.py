"""Schedules and stages, with no ranks."""

import itertools
import random
from collections import Counter

import pytest

from shardmesh.parallel import PipelineSchedule, PlanError
from shardmesh.parallel.pipeline.stages import balanced


def random_schedule(seed):
    rng = random.Random(seed)
    kind, ranks = rng.choice(["1f1b", "interleaved", "zero_bubble"]), rng.randint(1, 8)
    return PipelineSchedule(kind, ranks, rng.randint(1, 20), ranks * (1 if kind == "1f1b" else rng.randint(1, 4)))


def play(schedule, forwards_meet):
    """The actions that get done. With `forwards_meet`, no rank leaves a forward before all have reached their own."""
    ranks, last = schedule.ranks, schedule.stages - 1
    queues, done = [schedule.actions(rank) for rank in range(ranks)], []

    def is_ready(kind, stage, at):
        if kind == "F":
            return not forwards_meet and (stage == 0 or ("F", stage - 1, at) in seen)
        needs = [("B", stage, at)] if kind == "W" else [("F", stage, at)] + [("B", stage + 1, at)] * (stage < last)
        return seen.issuperset(needs)

    seen = set()
    while True:
        ready = [queue for queue in queues if queue and is_ready(*queue[0])]
        heads = {(queue[0].kind, queue[0].stage // ranks, queue[0].microbatch) if queue else None for queue in queues}
        if forwards_meet and len(heads) == 1 and None not in heads and heads.pop()[0] == "F":
            ready = queues
        if not ready:
            return done
        done += [queue.pop(0) for queue in ready]
        seen.update(done[-len(ready) :])


@pytest.mark.parametrize("forwards_meet", [False, True], ids=["alone", "together"])
def test_every_schedule_ends_and_runs_each_action_once(forwards_meet):
    for schedule in map(random_schedule, range(300)):
        kinds = "FBW" if schedule.kind == "zero_bubble" else "FB"
        wanted = itertools.product(kinds, range(schedule.stages), range(schedule.microbatches))
        assert Counter(play(schedule, forwards_meet)) == Counter(wanted), repr(schedule)


def test_every_schedule_keeps_its_bound_on_memory():
    for schedule in map(random_schedule, range(300)):
        ranks, chunks = schedule.ranks, schedule.stages // schedule.ranks
        change = {"F": 1, "W" if schedule.kind == "zero_bubble" else "B": -1}
        for rank in range(ranks):
            actions = schedule.actions(rank)
            assert {action.stage % ranks for action in actions} == {rank}
            peak = max(itertools.accumulate(change.get(action.kind, 0) for action in actions))
            # No more than the first rank of 1F1B holds, in blocks; and under twice that if rounds are uneven.
            limit = chunks * ranks if chunks == 1 or schedule.microbatches % ranks == 0 else 2 * chunks * ranks - 1
            assert peak == schedule.in_flight(rank) <= limit, repr(schedule)


@pytest.mark.parametrize(("ranks", "count"), [(2, 2), (4, 8), (8, 32)])
def test_idle_shares_are_those_of_theory(ranks, count):
    for kind, stages, waits in [
        ("1f1b", 1, 3),
        ("interleaved", 2, 3 / 2),
        ("interleaved", 4, 3 / 4),
        ("zero_bubble", 1, 1),
    ]:
        idle = waits * (ranks - 1)
        assert PipelineSchedule(kind, ranks, count, ranks * stages).idle_share() == pytest.approx(
            idle / (3 * count + idle)
        )


def test_a_schedule_is_drawn(tmp_path):
    assert str(PipelineSchedule("1f1b", 2, 2)).splitlines() == [
        "rank 0  F0 F1 .  .  B0 -  .  B1 -",
        "rank 1  .  F0 B0 -  F1 B1 -  .  .",
    ]
    PipelineSchedule("zero_bubble", 2, 3, 4).draw(tmp_path / "schedule.svg")
    assert "weights' gradients" in (tmp_path / "schedule.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gpipe", 2, 2), "one of"),
        (("1f1b", 2, 0), "above 0"),
        (("interleaved", 2, 2, 3), "multiple"),
        (("1f1b", 8, 10**9), "at most"),
    ],
)
def test_bad_schedules_are_refused(arguments, message):
    with pytest.raises(PlanError, match=message):
        PipelineSchedule(*arguments)


def test_no_cut_makes_the_slowest_stage_faster_within_the_memory():
    for rng in map(random.Random, range(200)):
        count, inner = rng.randint(1, 4), rng.randint(0, 7)
        flops, weights = ([rng.choice([0, 1, 1, 2, 7]) for _ in range(inner + 2)] for _ in range(2))
        room = rng.choice([0, 8, 100])

        def rating(sizes, flops=flops, weights=weights, room=room):
            ends = [0, *(1 + end for end in itertools.accumulate(sizes[:-1])), len(flops)]
            held, slowest = (max(sum(each[a:b]) for a, b in itertools.pairwise(ends)) for each in (weights, flops))
            return max(held, room), slowest

        cuts = [sizes for sizes in itertools.product(range(inner + 1), repeat=count) if sum(sizes) == inner]
        assert rating(balanced(flops, weights, count, room)) == min(map(rating, cuts))


def test_a_heavy_head_leaves_the_last_stage_fewer_blocks():
    assert balanced([0, *[10] * 11, 20], [0] * 13, 3, 1) == [5, 4, 2]
