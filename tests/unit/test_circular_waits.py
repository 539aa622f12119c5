"""The search for circles, against a simulation of the ranks."""

import itertools
import random

from kvstore_hvd.training.circular_waits import Wait, closing_wait


def simulate(seed):
    """Ranks take and await their turns at random times. Returns whether any had to be released."""
    chance = random.Random(seed)
    size = chance.randint(3, 6)
    possible = [each for count in (2, 3) for each in itertools.combinations(range(size), count)]
    turns = chance.choices(chance.sample(possible, 3), k=6)
    scripts = [[members for members in turns if rank in members] for rank in range(size)]
    if seed % 2:
        for script in scripts:
            chance.shuffle(script)
    reached = [dict.fromkeys(script, 0) for script in scripts]
    taken = [dict(each) for each in reached]
    awaited, heard, released = {}, [{} for _ in range(size)], False

    def wait_of(rank):
        return Wait(0, *awaited[rank], dict(taken[rank]))  # a set's members serve as its id

    def is_stuck(rank, seen=()):
        if rank not in awaited:
            return False
        members, number = awaited[rank]
        late = [other for other in members if taken[other][members] <= number]
        return rank in seen or any(is_stuck(other, (*seen, rank)) for other in late)

    for rank in chance.choices(range(size), k=1500):
        if rank not in awaited:
            if scripts[rank]:
                members = scripts[rank].pop(0)
                awaited[rank] = members, reached[rank][members]
                reached[rank][members] += 1
                taken[rank][members] = max(taken[rank][members], reached[rank][members])
            continue
        members, number = awaited[rank]
        if all(taken[other][members] > number for other in members):
            del awaited[rank]  # what the others have heard of it stays
            continue
        for higher in range(rank + 1, size):
            if chance.random() < 0.5:
                heard[higher][rank] = wait_of(rank)
        if closing := closing_wait(wait_of(rank), heard[rank]):
            assert released or is_stuck(rank), seed
            taken[rank][closing.set_id] += 1
            released = True
    assert not awaited and not any(scripts), seed
    return released


def test_every_circle_is_broken_and_ranks_in_one_order_have_none():
    released = list(map(simulate, range(200)))
    assert not any(released[::2]) and sum(released[1::2]) > 30


def test_a_wait_from_before_a_join_closes_no_circle():
    own = Wait(era=1, set_id=1, number=0, taken={0: 0, 1: 1})
    other = Wait(era=1, set_id=0, number=0, taken={0: 1, 1: 0})
    assert closing_wait(own, {0: other}) == other
    assert closing_wait(own, {0: other._replace(era=0)}) is None
