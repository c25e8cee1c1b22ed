"""From a draft to the fastest program that fits: bucket the collectives, put them in order, and overlap them."""

from collections import defaultdict

from explorer.schedule.buckets import with_buckets
from explorer.schedule.draft import Draft, Section, finish
from explorer.schedule.overlap import overlap
from explorer.schedule.program import Program, Store
from explorer.schedule.track import Track


def arrange(draft: Draft, budget: float) -> Program:
    """If the draft is over the budget as it is, its peak stays as it is."""
    track = Track(draft, budget)
    track.budget = max(budget, track.peak)
    return finish(overlap(ordered(with_buckets(track))))


def ordered(track: Track) -> Track:
    """Put each window's gathers ahead of the other collectives of the window before, as far as memory allows.

    The overlap pass keeps the order, so a gather that came after them could start no sooner than they do.
    """
    window = track.draft.window
    others: dict[int, int] = {}  # the first position in each window at which something else communicates
    current, barriers = 0, set(track.barriers)
    instead: dict[int, Section] = {}
    ahead: dict[int, Section] = defaultdict(list)
    previous = 0
    for position in sorted([*track.collectives, *barriers]):
        convert = track.collectives.get(position)
        current = window[convert.target] if convert else current
        if convert is None or not track.is_gather(convert):
            others.setdefault(current, position)
        elif (gap := others.get(current - 1, others.get(current))) is not None:
            gap = track.start_early(position, max(gap, previous, track.section(position).start), in_flight=False)
            while gap < position and type(track.items[gap]) is Store:  # stores stay with their conversion
                gap += 1
            previous, instead[position] = gap, []
            ahead[gap].append(convert)
        else:
            previous = position + 1
    if not ahead:
        return track
    for gap, converts in ahead.items():
        instead[gap] = [*converts, *instead.get(gap, [track.items[gap]])]
    return Track(track.rearranged(instead), track.budget)
