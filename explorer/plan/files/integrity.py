"""Checks that a plan read from a file hangs together, so that damage shows on loading and not in a replay."""

from itertools import pairwise
from numbers import Number
from typing import Any

from explorer.errors import one_of
from explorer.graph import Graph, Node, Operand, Value, ops
from explorer.graph.calls import is_random
from explorer.graph.dtypes import torch_dtype
from explorer.hardware import GPU
from explorer.hardware.work import work_of
from explorer.plan.files.pipeline_integrity import check_pipeline
from explorer.plan.pipelined import PipelinePlan
from explorer.plan.plan import Plan
from explorer.program.decisions import FoldedDecisions, by_node
from explorer.program.instructions import Buffer, Compute, Convert, Free, Program, Store, Update, Wait
from explorer.program.optimizers import OPTIMIZERS
from explorer.sharding.layout import Layout, Mesh
from explorer.sharding.signature import signature_of

_MAX_STREAMS = 8


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def check_plan(plan: Plan) -> None:
    one_of("optimizer", plan.settings.optimizer, OPTIMIZERS)
    torch_dtype(plan.settings.reduce_dtype or "float32"), torch_dtype(plan.graph.call.compute_dtype or "float32")
    _check_gpu(plan.cluster.gpu)
    values = _check_graph(plan.graph)
    _check_ops(plan.graph)
    if isinstance(plan, PipelinePlan):
        for stage in plan.stage_plans:
            check_plan(stage)
        return check_pipeline(plan)
    _require([program.ranks for program in plan.programs] == [(0, plan.cluster.n_gpus)], "its ranks are not the mesh's")
    _check_program(plan.program, plan.graph, values, plan.cluster.shape)
    tasks = (task for item in plan.program.forward + plan.program.backward for task in getattr(item, "tasks", ()))
    offloads = plan.settings.offload and bool(plan.program.host_bytes)
    _require(offloads or not any(task.link == "host" for task in tasks), "it copies from a host that holds nothing")
    _require(offloads or not plan.settings.offload or not plan.graph.n_parameters, "it offloads nothing")
    lasting = plan.program.resident_bytes, plan.program.accumulator_bytes, plan.program.optimizer_bytes
    _require(max(lasting) <= plan.peak_memory, "its state is larger than its peak")
    _check_decisions(plan.decisions, plan.graph, plan.cluster.shape)


def _check_gpu(gpu: GPU) -> None:
    _require(gpu.links.compute_slowdown < 1, "its slowdown is not a share")
    for timings in gpu.timings:
        _require(timings.points and 0 < timings.span.nodes <= timings.span.ranks > 1, "a measurement is malformed")
    for points in (gpu.stream_times, *(timings.points for timings in gpu.timings)):
        _require(all(a[0] < b[0] for a, b in pairwise(points)), "its measured sizes are out of order")


def _operands(arg: Any) -> list[int]:
    if isinstance(arg, tuple):
        return [index for item in arg for index in _operands(item)]
    return [arg.index] if isinstance(arg, Operand) else []


def _check_graph(graph: Graph) -> dict[int, Value]:
    values: dict[int, Value] = {}
    sources = {node.id: node for node in graph.nodes if node.op in ops.SOURCES}
    for index, node in enumerate(graph.nodes):
        _require(bool(node.outputs) != (node.op in ops.SINKS), f"node {index} is malformed")
        _require(
            sorted(_operands(tuple(node.args.values()))) == list(range(len(node.inputs))),
            f"node {index} has wrong operands",
        )
        _require(node.op not in ops.SINKS or len(node.inputs) == 1, f"node {index} has no input")
        if node.op in ("gradient", "buffer_update"):
            target = sources.get(node.args["target"])
            _require(target and len(target.shape) == len(node.shape), f"node {index} has no target")
        _require(node.op != "constant" or index in graph.constants, f"constant {index} has no values")
        for value in node.outputs:
            _require(min(value.shape, default=0) >= 0 and value.nbytes < 2**63, f"node {index} has an impossible shape")
            values[value.id] = value
    tables: dict[str, dict[str, Any]] = {"parameter": graph.parameters, "input": graph.inputs}
    for op, table in tables.items():
        declared = {node.name: node.id for node in sources.values() if node.op == op}
        _require(declared == {name: entry.node for name, entry in table.items()}, f"its {op}s are not the graph's")
    running = {"", *(node.module for node in graph.nodes if node.is_op and node.phase == "forward")}
    _require(not graph.modules or running <= graph.modules.keys(), "its modules are not those of its nodes")
    for parameter in graph.parameters.values():
        torch_dtype(parameter.dtype)
    for given in graph.inputs.values():
        _require(
            given.low <= given.high and given.batch_dim in (None, *range(len(sources[given.node].shape))),
            "an input is malformed",
        )
    for node_id, data in graph.constants.items():
        _require(len(data) == sources[node_id].outputs[0].nbytes, f"constant {node_id} has the wrong size")
    return values


def _check_ops(graph: Graph) -> None:
    """Each op's arguments and tensors fit its sharding rule and its price. A user's op may have neither here."""
    alike = {(node.form(), repr(node.args)): node for node in graph.nodes if node.is_op and ops.is_built_in(node.op)}
    for node in alike.values():
        try:
            _check_operands(node)
            signature_of(node), is_random(node)
            work_of(node, *node.packed_shapes)
        except Exception as error:
            raise ValueError(f"node {node.id} has arguments or tensors that {node.op} does not take") from error


def _check_operands(node: Node) -> None:
    operator = ops.torch_op(node.op)
    if operator is None or operator._schema.is_mutable:  # a replay refuses those by name
        return
    if type(dim := node.args.get("dim")) is int:
        ndim = max(1, *(len(value.shape) for value in node.inputs + node.outputs))
        _require(-ndim <= dim < ndim, "its dim is out of range")
    for argument in operator._schema.arguments:
        if str(argument.type) in ("number", "Tensor"):
            given = node.args.get(argument.name) if argument.has_default_value() else node.args[argument.name]
            _require(isinstance(given, Operand | Number | None), "an operand is no tensor or number")


def _are_axes(axes: tuple[int, ...], mesh: Mesh) -> bool:
    return len(axes) == len(set(axes) & set(range(len(mesh))))


def _check_layout(layout: Layout, value: Value, mesh: Mesh) -> None:
    axes = tuple(axis for group in (*layout.dims, layout.partial) for axis in group)
    _require(_are_axes(axes, mesh), "a layout has wrong axes")
    _require(len(layout.dims) == len(layout.units) == len(value.shape), "a layout has the wrong rank")
    _require(
        all(unit > 0 and size % unit == 0 for size, unit in zip(value.shape, layout.units, strict=True)),
        "a layout has wrong units",
    )


def _check_decisions(decisions: FoldedDecisions, graph: Graph, mesh: Mesh) -> None:
    decided = sorted(node for block in decisions for repeat in block.repeats for node in repeat)
    _require(not decisions or decided == list(range(len(graph.nodes))), "its decisions are not one for each node")
    for index, (strategy, _, kept, *_) in by_node(decisions).items():
        node = graph.nodes[index]
        fits = (len(strategy.inputs), len(strategy.outputs)) == (len(node.inputs), len(node.outputs))
        _require(fits and set(kept) <= set(range(len(node.inputs))), f"node {index} has a wrong decision")
        for layout, value in zip(strategy.inputs + strategy.outputs, node.inputs + node.outputs, strict=True):
            _check_layout(layout, value, mesh)


def _check_steps(convert: Convert, source: Buffer, target: Buffer, values: dict[int, Value], mesh: Mesh) -> None:
    chain = [source.layout, *(step.after for step in convert.steps)]
    _require(source.value == target.value, "a conversion has wrong buffers")
    _require(chain == [*(step.before for step in convert.steps), target.layout], "a conversion has wrong steps")
    for step in convert.steps:
        _check_layout(step.after, values[source.value], mesh)
        _require(step.axes and _are_axes(step.axes, mesh), "a step has wrong axes")
    _require(convert.deferred <= len(convert.steps), "a conversion defers steps that it does not have")
    _require(not convert.resident or source.kind == "weights", "what is resident is not a weight")
    torch_dtype(convert.wire_dtype), torch_dtype(convert.dtype)


def _check_program(program: Program, graph: Graph, values: dict[int, Value], mesh: Mesh) -> None:
    buffers = dict(enumerate(program.buffers))
    nodes = dict(enumerate(graph.nodes))
    for buffer in program.buffers:
        _check_layout(buffer.layout, values[buffer.value], mesh)

    def holds(indices: tuple[int, ...], wanted: tuple[Value, ...]) -> bool:
        return [buffers[index].value for index in indices] == [value.id for value in wanted]

    ready, covered = set(program.sources.values()), set(program.sources)
    pending: dict[int, list[int]] = {}
    _require(buffers.keys() >= set(program.reserved), "it reserves an unknown buffer")
    _require(program.slowdown < 1, "its slowdown is not a share")
    _require(all(holds((b,), nodes[n].outputs) for n, b in program.sources.items()), "a source has the wrong buffer")
    for instruction in program.forward + program.backward + program.optimizer:
        match instruction:
            case Compute(node, inputs, outputs, exchange):
                fits = nodes[node].is_op and holds(inputs, nodes[node].inputs) and holds(outputs, nodes[node].outputs)
                _require(
                    fits
                    and ready.issuperset(inputs)
                    and {*exchange, *instruction.synchronized} <= set(range(len(mesh))),
                    f"node {node} has wrong buffers",
                )
                ready.update(outputs)
                covered.add(node)
            case Convert():
                _require(instruction.tasks and 0 <= instruction.stream < _MAX_STREAMS, "a conversion is malformed")
                for part in instruction.parts:
                    _require(part.node in nodes and part.source in ready, "a conversion has wrong buffers")
                    _check_steps(part, buffers[part.source], buffers[part.target], values, mesh)
                keys = {part.bucket_key for part in instruction.parts}
                is_bucket = instruction.coalesced or instruction.staged
                _require(not is_bucket or (len(keys) == 1 and None not in keys), "a bucket is malformed")
                pending[instruction.target] = [part.target for part in instruction.parts]
                if not instruction.background:
                    ready.update(pending.pop(instruction.target))
            case Wait(index):
                ready.update(pending.pop(index))
            case Free(index):
                ready.remove(index)
            case Store(node, index):
                _require(
                    nodes[node].op in ops.SINKS and index in ready and holds((index,), nodes[node].inputs),
                    f"node {node} stores the wrong buffer",
                )
                covered.add(node)
            case Update(node):
                _require(nodes[node].op == "parameter", "the optimizer updates what is not a parameter")
        for task in getattr(instruction, "tasks", ()):
            _require(_are_axes(task.axes, mesh) and (task.axes or task.link in ("", "host")), "a task has wrong axes")
    _require(not pending and covered == set(nodes), "its program is incomplete")
