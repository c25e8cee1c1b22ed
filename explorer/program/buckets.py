"""Small gathers and reductions that share one collective, and so pay its latency once."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from explorer.graph.dtypes import itemsize
from explorer.program.bucket_sizes import Sizing, worth
from explorer.program.draft import Draft, Section
from explorer.program.instructions import Convert, Task
from explorer.program.pricing import is_contiguous
from explorer.program.track import Track
from explorer.sharding.layout import ranks

_ROUNDS = 6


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
    coalesced = tuple(replace(convert, overwrites=False, scratch=0, tasks=()) for convert in converts[1:])
    return replace(first, overwrites=False, scratch=max(peak - nbytes, 0), tasks=tuple(tasks), coalesced=coalesced)


def with_buckets(track: Track) -> Track:
    """Bucket the small collectives of a window, and the tiny ones of several, where that pays and fits the budget."""
    buckets = _buckets(track)
    place = {id(item): position for position, item in enumerate(track.items)} if buckets else {}
    place |= {id(bucket): positions[0 if track.is_gather(bucket) else -1] for positions, bucket in buckets}
    for _ in range(_ROUNDS):
        if not buckets:
            break
        if (result := Track(_merged(track, buckets), track.budget)).peak <= track.budget:
            return result
        # Wherever memory is over, undo the largest bucket that is open there.
        over = np.array([place[id(result.items[index])] for index in np.flatnonzero(result.memory > track.budget)])
        kept = []
        for positions, bucket in sorted(buckets, key=lambda pair: -max(task.nbytes for task in pair[1].tasks)):
            if (inside := (positions[0] <= over) & (over <= positions[-1] + 1)).any():
                over = over[~inside]
            else:
                kept.append((positions, bucket))
        buckets = kept
    return track


def _buckets(track: Track) -> list[tuple[list[int], Convert]]:
    draft, sizing = track.draft, Sizing(track.draft.pricer)
    runs: dict[Hashable, list[list[int]]] = {}
    filled: dict[Hashable, int] = {}
    for position, convert in track.collectives.items():
        if not (track.is_gather(convert) or track.is_reduction(convert)) or not (sizes := sizing.of(convert.tasks)):
            continue
        if (key := convert.bucket_key) is None:
            continue
        key = key, track.section(position), track.is_gather(convert)
        if key in runs:
            same_window = draft.window[track.collectives[runs[key][-1][-1]].target] == draft.window[convert.target]
            if filled[key] < (sizes.full if same_window else sizes.tiny):
                runs[key][-1].append(position)
                filled[key] += sizes.own
                continue
        runs.setdefault(key, []).append([position])
        filled[key] = sizes.own
    buckets = []
    for positions in (run for found in runs.values() for run in found if len(run) > 1):
        members = [track.collectives[position] for position in positions]
        if worth((bucket := bucketed(members, draft)).tasks) < sum(worth(member.tasks) for member in members):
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
