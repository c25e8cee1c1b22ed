"""What a run's `Software` does to a recipe's program: its overlap, its copies, and the host's time for collectives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from explorer.graph import ops
from explorer.hardware.host import side_by_side
from explorer.program.blocking import without_overlap
from explorer.program.draft import views_in
from explorer.program.instructions import Compute, Convert, Instruction, Program, Store, Task
from explorer.program.pricing import Pricer

_NEGLIGIBLE = 0.002  # of a micro-step


def under_software(program: Program, pricer: Pricer, tensor_axis: int | None) -> Program:
    software, settings = pricer.settings.software, pricer.settings
    if software.flat_buffers:
        program = _with_flat_buffers(program, pricer)
    if software.fp8_gather and settings.fp8_layers:
        program = _changed(program, lambda section: (_gathered_in_fp8(item, pricer) for item in section))
    if software.regather:
        program = _changed(program, lambda section: (_sequence_first(item, tensor_axis) for item in section))
    if software.overlap_tensor or software.overlap_experts or software.regather:
        program = _changed(program, lambda section: _overlapped(section, program, pricer, tensor_axis))
    program = _with_host_waits(program, pricer)
    return program if software.overlap_data else without_overlap(program, pricer.graph, settings.grad_accum)


def _changed(program: Program, change: Callable[[Sequence[Instruction]], Iterable[Instruction]]) -> Program:
    return replace(program, forward=tuple(change(program.forward)), backward=tuple(change(program.backward)))


def _is_of_weights(item: Convert, program: Program, pricer: Pricer) -> bool:
    graph = pricer.graph
    return graph.nodes[item.node].op == "gradient" or pricer.is_weight(graph.value(program.buffers[item.source].value))


def _with_flat_buffers(program: Program, pricer: Pricer) -> Program:
    """Nothing is copied around a collective of weights or gradients. A gradient exists only in its accumulator."""
    graph, buffers = pricer.graph, list(program.buffers)
    bases = views_in(graph, program.backward)
    parts = [part for item in program.backward if type(item) is Convert for part in item.parts]
    sources = {part.target: part.source for part in parts} | bases
    for item in program.backward:
        if type(item) is Store and pricer.is_accumulated(graph.nodes[item.node]):
            buffer: int | None = item.buffer
            while buffer is not None:
                buffers[buffer], buffer = buffers[buffer]._replace(nbytes=0), sources.get(buffer)

    def flat(item: Instruction) -> Instruction:
        if type(item) is Store and graph.nodes[item.node].op == "gradient":
            return replace(item, tasks=())
        if type(item) is Convert and _is_of_weights(item, program, pricer) and not item.host_copy:
            return replace(item, tasks=tuple(task for task in item.tasks if task.link), scratch=0)
        return item

    return replace(_changed(program, lambda section: map(flat, section)), buffers=tuple(buffers))


def _gathered_in_fp8(item: Instruction, pricer: Pricer) -> Instruction:
    """The gathers for a float8 layer send a byte for each element."""
    if type(item) is not Convert or [step.kind for step in item.steps] != ["all_gather"]:
        return item
    users = (pricer.graph.nodes[part.node] for part in item.parts)
    paths = (user.name.rpartition(".")[0] if user.op == "parameter" else user.module for user in users)
    if pricer.settings.fp8_layers.isdisjoint(paths):
        return item

    def halved(task: Task) -> Task:
        if task.kind != "all_gather":
            return task
        return pricer.collective(task.kind, task.nbytes // 2, task.axes)._replace(once=task.once)

    return replace(item, tasks=tuple(map(halved, item.tasks)))


def _sequence_first(item: Instruction, tensor_axis: int | None) -> Instruction:
    """With the sequence as the first dim, its parts lie end to end, and no copy has to pack them."""
    if type(item) is not Convert or [step.axes for step in item.steps] != [(tensor_axis,)] or not item.communicates:
        return item
    return replace(item, tasks=tuple(task for task in item.tasks if task.kind != "copy"))


def _overlapped(
    section: Sequence[Instruction], program: Program, pricer: Pricer, tensor_axis: int | None
) -> Iterable[Instruction]:
    """A layer's collectives hide behind the section's matmuls, and the experts' behind any of its compute."""
    graph, computes = pricer.graph, [item for item in section if type(item) is Compute]
    matmuls = (item for item in computes if graph.nodes[item.node].op in (ops.MATMUL, ops.EXPERT_MATMUL))
    room = {
        kind: _time(task for item in items for task in item.tasks)
        for kind, items in [("tensor", matmuls), ("experts", computes)]
    }
    kinds = [_overlap_of(item, program, pricer, tensor_axis) for item in section]
    sending = dict.fromkeys(room, 0.0)
    for item, kind in zip(section, kinds, strict=True):
        if kind:
            sending[kind] += _time(task for task in _tasks(item) if task.link)
    for item, kind in zip(section, kinds, strict=True):
        if kind and type(item) is Convert:
            hidden = pricer.cluster.gpu.links.overlap * min(room[kind] / (sending[kind] or 1), 1)
            item = replace(item, tasks=tuple(_beside(task, hidden) if task.link else task for task in item.tasks))
        yield item


def _overlap_of(item: Instruction, program: Program, pricer: Pricer, tensor_axis: int | None) -> str | None:
    """Which kind it is, if the software overlaps it: "tensor" or "experts"."""
    graph, software = pricer.graph, pricer.settings.software
    if type(item) is not Convert or item.background or _is_of_weights(item, program, pricer):
        return None
    if (value := graph.value(program.buffers[item.source].value)).is_routed:
        return "experts" if software.overlap_experts else None
    if not any(tensor_axis in step.axes for step in item.steps):
        return None
    # A layer that gathers again does so beside its input's gradient, and sums that beside its weight's.
    is_again = graph.producer[value.id].phase == "forward" and graph.nodes[item.node].phase == "backward"
    is_summed = graph.nodes[item.node].phase == "backward" and bool(item.steps[0].before.partial)
    return "tensor" if software.overlap_tensor or (software.regather and (is_again or is_summed)) else None


def _beside(task: Task, hidden: float) -> Task:
    return task._replace(time=task.time * (1 - hidden), hidden=task.time * hidden)


def _tasks(item: Instruction) -> tuple[Task, ...]:
    return getattr(item, "tasks", ())


def _time(tasks: Iterable[Task]) -> float:
    return sum(task.time for task in tasks)


def blocking_collectives(program: Program) -> list[Convert]:
    """Those of activations, which the host issues from inside the layers. A scalar is the loss, or a count."""
    items = (item for item in program.forward + program.backward if type(item) is Convert and not item.background)
    targets = ((item, program.buffers[item.target]) for item in items if item.communicates)
    return [item for item, target in targets if target.kind == "activations" and target.layout.dims]


def _with_host_waits(program: Program, pricer: Pricer) -> Program:
    """The wrappers of parallel layers slow the host. Where the GPU then runs out of work, it waits at each."""
    gpu, collectives = pricer.cluster.gpu, blocking_collectives(program)
    if gpu.synchronous or not collectives:
        return program
    inline = (item for item in program.forward + program.backward if not getattr(item, "background", False))
    wait, busy = pricer.kernels.wait, _time(task for item in inline for task in _tasks(item) if not task.once)
    device = busy - wait.per_kernel * wait.kernels
    host = wait.issuing + gpu.kernels.host_collective * len(collectives)
    each = Task("host_wait", (side_by_side(host, max(device, 0)) - busy) / len(collectives))
    if each.time * len(collectives) <= _NEGLIGIBLE * busy:
        return program
    targets = {item.target for item in collectives}
    return _changed(
        program,
        lambda section: (
            replace(item, tasks=(each, *item.tasks)) if type(item) is Convert and item.target in targets else item
            for item in section
        ),
    )
