"""What kind of step a plan is, so that it can be held beside the published runs of that kind."""

from collections.abc import Sequence

from explorer.graph import Graph, ops
from explorer.program.instructions import Compute, Program
from explorer.program.settings import StepSettings
from explorer.sharding.context import splits_context


def traits_of(stages: Sequence[tuple[Graph, Program]], settings: StepSettings) -> tuple[str, ...]:
    """In alphabetical order. Plain data and tensor parallelism have none."""
    attentions = [
        (graph.nodes[run.node], program.buffers[run.inputs[0]].layout)
        for graph, program in stages
        for run in program.forward
        if isinstance(run, Compute) and graph.nodes[run.node].op == ops.ATTENTION
    ]
    traits = {
        "context": any(splits_context(node, (layout,)) for node, layout in attentions),
        "documents": any("documents" in node.args for node, _ in attentions),
        "experts": any(graph.routes for graph, _ in stages),
        "fp8": settings.fp8_layers,
        "offload": settings.offload,
        "pipeline": len(stages) > 1,
        "sharded optimizer math": settings.optimizer in ("muon", "adafactor"),
    }
    return tuple(name for name, has in traits.items() if has)
