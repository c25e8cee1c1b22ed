"""Running one torch call on a model's outputs.

The call is captured as a small graph, which follows its operands' layouts and runs like the model's own. One that can't
be captured runs on whole tensors.
"""

import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from explorer.capture.arguments import map_tensors
from explorer.graph import Graph
from explorer.graph.calls import is_random
from explorer.plan.plan import Plan
from explorer.program.blocking import without_overlap
from explorer.program.settings import StepSettings
from explorer.sharding.layout import Layout
from explorer.sharding.storable import in_mesh_order
from explorer.training import local_counts
from explorer.training.autograd import converted
from explorer.training.batch_dims import Followed, follow
from explorer.training.batches import Batches
from explorer.training.dtensors import as_dtensor
from explorer.training.outputs import Lineage, Output, Part
from explorer.training.pairing import Pairing
from explorer.training.ranks import Ranks
from explorer.training.shares import selects_by_mask
from explorer.training.step import AutogradProgram
from explorer.training.torch_calls import TorchCall, remember, stand_in
from explorer.training.transfer import transfer

_CALLS_KEPT = 512


class _Traced(NamedTuple):
    """`step` is None if each rank can make the call alone. `views` has, by result, the leaf that it is a view of."""

    step: AutogradProgram | None
    output: Any
    followed: dict[str, Followed]
    views: dict[str, int]


class Operations:
    """The runner of torch calls on a model's outputs."""

    def __init__(self, plan: Plan, ranks: Ranks, batches: Batches) -> None:
        # One op is not worth compiling, and follows its operands rather than any node of the model's.
        self.plan = replace(plan, settings=StepSettings(tf32=plan.tf32), decisions=())
        self.ranks, self.batches, self.pairing = ranks, batches, Pairing(ranks, batches)
        self._traced: dict[Any, _Traced | None] = {}

    def wrap(self, part: Part, lineage: Lineage) -> Output:
        output: Any = as_dtensor(part.tensor, in_mesh_order(part.layout), part.shape, self.ranks.mesh)
        output.__class__, output._part, output._home, output.lineage = Output, part, self, lineage
        output._aliases = [weakref.ref(output)]
        return output

    def whole(self, part: Part) -> Tensor:
        return converted(part.tensor, self.ranks, part.layout, Layout.replicated(len(part.shape)), part.shape)

    def part_in(self, layout: Layout, tensor: Tensor) -> Tensor:
        """This rank's part of an output, of another DTensor, or of a whole plain tensor."""
        if isinstance(tensor, Output):
            part = tensor._own
        else:
            part = _replicated(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.to(self.ranks.device))
        return converted(part.tensor, self.ranks, part.layout, layout, part.shape)

    def apply(self, call: TorchCall, whole: bool) -> Any:
        """With `whole`, the call runs on whole plain tensors, and its results are left plain."""
        lineage = local_counts.merged(call)
        paired = self.pairing.read(call, lineage, lambda: self._is_row_wise(call))
        if self.batches.size > 1:
            lineage = local_counts.checked(call, paired, lineage, self.batches.size)
        operands, dims = paired.operands, paired.dims
        if whole:
            return call(*(self.whole(item) if isinstance(item, Part) else item for item in operands))
        parts = {
            i: item if isinstance(item, Part) else _replicated(item.to(self.ranks.device))
            for i, item in enumerate(operands)
            if isinstance(item, Part | Tensor)
        }
        needs_a_graph = self.ranks.size > 1 and any(part.shape for part in parts.values())
        traced = self._trace(call, parts, dims) if needs_a_graph else None
        in_order = 0 if selects_by_mask(call) and dims.get(0) == dims.get(1) == 0 else None

        def wrapped(name: str, part: Part) -> Tensor:
            result = self.wrap(part, lineage._replace(dim=traced.followed[f":{name}"].dim if traced else in_order))
            local_counts.check_sum(result.lineage)
            if result.lineage.summed and result.lineage.dim is None:
                result.lineage = result.lineage._replace(weighted=False)
            base = call.leaves[traced.views[name] if traced and name in traced.views else 0]
            is_view = name in traced.views if traced else part.tensor._is_view()
            return result.as_view_of(base) if is_view and isinstance(base, Output) and not call.on_a_copy else result

        if traced and (step := traced.step):
            seed = self.ranks.first(int(torch.randint(2**62, (), device="cpu"))) if step.is_random else 0
            results = step({f"args.{i}": part.tensor for i, part in parts.items()}, seed)
            return map_tensors(
                lambda name, like: wrapped(
                    name, Part(results[f":{name}"], step.layouts[f":{name}"], tuple(like.shape))
                ),
                "output",
                traced.output,
            )[0]
        result = call(*(self.whole(item) if isinstance(item, Part) else item for item in operands))
        return map_tensors(lambda name, tensor: wrapped(name, _replicated(tensor)), "output", [result])[0]

    def _is_row_wise(self, call: TorchCall) -> bool:
        outputs = {i: leaf for i, leaf in enumerate(call.leaves) if isinstance(leaf, Output)}
        parts = {i: _replicated(leaf) for i, leaf in enumerate(call.leaves) if isinstance(leaf, Tensor)}
        traced = self._trace(call, parts, {i: x.lineage.dim for i, x in outputs.items() if x.lineage.dim is not None})
        return traced is not None and all(dim is not None for dim, _ in traced.followed.values())

    def _trace(self, call: TorchCall, parts: dict[int, Part], dims: dict[int, int]) -> _Traced | None:
        leaves = [stand_in(parts[i].shape, parts[i].tensor) if i in parts else x for i, x in enumerate(call.leaves)]
        fixed = {f"args.{i}": part.layout for i, part in parts.items()}
        if (key := (call.key(leaves), *fixed.values(), *dims.items())) in self._traced:
            return self._traced[key]
        if not (recording := call.trace(leaves)):
            return remember(self._traced, key, None, _CALLS_KEPT)
        graph, step = recording.graph(dict.fromkeys(fixed)), None
        if any(any(layout.dims) for layout in fixed.values()) or any(map(is_random, graph.nodes)):
            plan = transfer(self.plan, graph, fixed)
            if plan.cluster.within:  # one stage can't make a background stream's groups without the others
                plan = replace(plan, programs=(without_overlap(plan.program, graph, 1),))
            step = AutogradProgram(plan, self.ranks, recording.differentiable)
        followed = follow(graph, {f"args.{i}": dim for i, dim in dims.items()})
        return remember(self._traced, key, _Traced(step, recording.output, followed, _views(graph)), _CALLS_KEPT)


def _replicated(tensor: Tensor) -> Part:
    with torch._C.DisableTorchFunctionSubclass():
        return Part(tensor, Layout.replicated(tensor.ndim), tuple(tensor.shape))


def _views(graph: Graph) -> dict[str, int]:
    views = {}
    for sink in (node for node in graph.nodes if node.op == "output"):
        node = graph.producer[sink.inputs[0].id]
        while node.is_view:
            node = graph.producer[node.inputs[0].id]
        if node.op == "input":
            views[sink.name[1:]] = int(node.name.rpartition(".")[2])
    return views
