"""Small gathers and reductions that share one collective, and so pay its latency once."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from explorer.graph.dtypes import itemsize
from explorer.schedule.draft import Draft, Section
from explorer.schedule.pricing import Pricer, is_contiguous
from explorer.schedule.program import Convert, Task
from explorer.schedule.track import Track
from explorer.sharding.layout import ranks

_FULL = 10  # a collective that takes this many times its latency has little to gain from company
# What a second on a link is worth in seconds of copying: all of it where the link is the limit, and next to nothing
# where it is hidden. One figure serves both, so that the MILP knows which conversions will be bucketed.
_LINK_WORTH = 0.3


def bucketed(converts: Sequence[Convert], draft: Draft) -> Convert:
    """One conversion for several with the same key. They are copied into one flat buffer, and a gather copies out."""
    pricer, first = draft.pricer, converts[0]
    values = [pricer.graph.value(draft.buffers[convert.source].value) for convert in converts]
    wire = itemsize(first.wire_dtype)
    tasks: list[Task] = []
    read = sum(pricer.nbytes(value, c.steps[0].before) for value, c in zip(values, converts, strict=True))
    held = peak = 0
    for index, step in enumerate(first.steps):
        count, flat, repacked = ranks(step.axes, pricer.mesh), 0, 0
        for value, own in zip(values, (convert.steps[index] for convert in converts), strict=True):
            before, after = (pricer.numel(value.shape, layout) * wire for layout in (own.before, own.after))
            if step.kind == "all_gather":
                flat += count * before
                repacked += 0 if is_contiguous(own, own.gathered_dim, count * before == after) else after
            elif step.kind == "reduce_scatter":
                flat += count * after
                repacked += 0 if is_contiguous(own, own.scattered_dim, count * after == before) else before
            else:
                flat += before
        collective = pricer.collective(step.kind, flat, step.axes)
        if step.kind == "all_gather":
            tasks += [pricer.copy(read + flat // count), collective, pricer.copy(2 * (flat + repacked))]
            held, peak = flat, max(peak, held + flat, 2 * flat)
        elif step.kind == "reduce_scatter":
            tasks += [pricer.copy(read + flat + 2 * repacked), collective]
            held, peak = flat // count, max(peak, held + flat + repacked, flat + flat // count)
        elif index and first.steps[index - 1].kind != "all_gather":  # the last step left it flat
            tasks.append(collective)
        else:
            tasks += [pricer.copy(read + flat), collective]
            held, peak = flat, max(peak, held + flat)
        read = held
    nbytes = sum(draft.buffers[convert.target].nbytes for convert in converts)
    if first.wire_dtype != first.dtype:
        tasks.append(pricer.copy(held + nbytes))
        peak = max(peak, held + nbytes)
    riders = tuple(replace(convert, overwrites=False, scratch=0, tasks=()) for convert in converts[1:])
    return replace(first, overwrites=False, scratch=max(peak - nbytes, 0), tasks=tuple(tasks), riders=riders)


def latency(pricer: Pricer, task: Task) -> float:
    """The part of a task's time that does not grow with its bytes."""
    return min(task.time, (pricer.collective(task.kind, 0, task.axes) if task.link else pricer.copy(0)).time)


def shared(pricer: Pricer, tasks: tuple[Task, ...], company: int) -> tuple[Task, ...]:
    """A conversion's part of the tasks of a bucket of `company` like it: what the MILP takes it to cost."""
    if company < 2 or _fullness(pricer, tasks) >= 1:
        return tasks
    together = (*tasks, _flat_copy(pricer, tasks))
    return tuple(task._replace(time=task.time - latency(pricer, task) * (1 - 1 / company)) for task in together)


def _flat_copy(pricer: Pricer, tasks: Sequence[Task]) -> Task:
    return pricer.copy(2 * max(task.nbytes for task in tasks))


def _fullness(pricer: Pricer, tasks: Sequence[Task]) -> float:
    """The share of a bucket that a conversion fills: 1 or more if it is better off alone."""
    if not (fixed := sum(latency(pricer, task) for task in tasks if task.link)):
        return math.inf
    saved = _LINK_WORTH * fixed + sum(latency(pricer, task) for task in tasks if not task.link)
    copy = _flat_copy(pricer, tasks)
    return (_link_time(tasks) - fixed) / (_FULL * fixed) if saved > copy.time - latency(pricer, copy) else math.inf


def _link_time(tasks: Sequence[Task]) -> float:
    return sum(task.time for task in tasks if task.link)


def with_buckets(track: Track) -> Track:
    """Bucket the small collectives of each window, where that saves time and fits the budget."""
    buckets = _buckets(track)
    if not buckets:
        return track
    result = Track(_merged(track, buckets), track.budget)
    if result.peak <= track.budget:
        return result
    # Undo those that are open where memory is over. The instructions that stay put show where that is.
    place = {id(item): position for position, item in enumerate(track.items)}
    place |= {id(bucket): positions[0] for positions, bucket in buckets}
    over = np.array([place[id(result.items[index])] for index in np.flatnonzero(result.memory > track.budget)])
    buckets = [(ps, bucket) for ps, bucket in buckets if not ((ps[0] <= over) & (over <= ps[-1] + 1)).any()]
    result = Track(_merged(track, buckets), track.budget)
    return result if result.peak <= track.budget else track


def _buckets(track: Track) -> list[tuple[list[int], Convert]]:
    draft, pricer = track.draft, track.draft.pricer
    movable = {p: c for p, c in track.collectives.items() if track.is_gather(c) or track.is_reduction(c)}
    on_links = sum(_link_time(convert.tasks) for convert in movable.values())
    on_gpu = sum(task.time for item in track.items for task in getattr(item, "tasks", ()) if not task.link)
    link_bound = on_links > on_gpu  # then buckets grow past their windows
    runs: dict[Hashable, list[list[int]]] = defaultdict(lambda: [[]])
    filled: dict[Hashable, float] = defaultdict(float)
    worth: dict[int, float] = {}  # the fullness of each list of tasks; twins share theirs
    for position, convert in movable.items():
        if id(tasks := convert.tasks) not in worth:
            worth[id(tasks)] = _fullness(pricer, tasks)
        if worth[id(tasks)] < 1 and (key := convert.bucket_key):
            where = track.section(position) if link_bound else draft.window[convert.target]
            if filled[key := (key, where, track.is_gather(convert))] >= 1:
                runs[key].append([])
                filled[key] = 0.0
            runs[key][-1].append(position)
            filled[key] += worth[id(tasks)]

    def cost(tasks: Sequence[Task]) -> float:
        return sum(task.time * ((1 if link_bound else _LINK_WORTH) if task.link else 1) for task in tasks)

    buckets = []
    for positions in (run for found in runs.values() for run in found if len(run) > 1):
        bucket = bucketed([movable[position] for position in positions], draft)
        if cost(bucket.tasks) < sum(cost(movable[position].tasks) for position in positions):
            buckets.append((positions, bucket))
    return buckets


def _merged(track: Track, buckets: list[tuple[list[int], Convert]]) -> Draft:
    """A bucket of gathers stands where its first did, and one of reductions where its last did."""
    instead: dict[int, Section] = {}
    for positions, bucket in buckets:
        stores = [store for p in positions if track.is_reduction(bucket) for store in track.stores_after(p)]
        instead.update((position, []) for position in positions + stores)
        instead[positions[-1 if stores else 0]] = [bucket, *(track.items[store] for store in stores)]
    return track.rearranged(instead)
