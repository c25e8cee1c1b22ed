"""Running one torch call on a model's outputs.

The call is captured as a small graph, which follows its operands' layouts and runs like the model's own. One that can't
be captured runs on whole tensors.
"""

import warnings
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from explorer.capture.arguments import call_text, map_tensors
from explorer.capture.recording import NoBackwardError, Recording
from explorer.errors import ExplorerError
from explorer.plan.plan import Plan
from explorer.program.pricing import StepSettings
from explorer.sharding.layout import Layout, Shape, shape_of
from explorer.sharding.storable import in_mesh_order
from explorer.training.batches import Batches
from explorer.training.dtensors import as_dtensor
from explorer.training.outputs import Output, Part
from explorer.training.ranks import Ranks
from explorer.training.step import AutogradProgram, converted
from explorer.training.transfer import transfer

_CALLS_KEPT = 512


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return [self.function(*args)]  # in a list, a scalar is not taken for a loss


class Operations:
    """The runner of torch calls on a model's outputs."""

    def __init__(self, plan: Plan, ranks: Ranks, batches: Batches) -> None:
        # One op is not worth compiling, and follows its operands rather than any node of the model's.
        self.plan = replace(plan, settings=StepSettings(tf32=plan.tf32), decisions=())
        self.ranks, self.batches = ranks, batches
        self._steps: dict[Any, tuple[AutogradProgram, Any] | None] = {}

    def wrap(self, tensor: Tensor, layout: Layout, shape: Shape) -> Tensor:
        output: Any = as_dtensor(tensor, in_mesh_order(layout), shape, self.ranks.mesh)
        output.__class__, output._own, output._home = Output, Part(tensor, layout, shape), self
        return output

    def whole(self, part: Part) -> Tensor:
        return converted(part.tensor, self.ranks, part.layout, Layout.replicated(len(part.shape)), part.shape)

    def apply(self, call: Callable[..., Any], leaves: list[Any], key: Any, whole: bool) -> Any:
        """A plain operand that is the same on all ranks is taken as whole, if the op can take it so. Otherwise it is
        each rank's share of the batch, such as its labels."""
        operands = [leaf._own if isinstance(leaf, Output) else leaf for leaf in leaves]
        batched = self.batches.size > 1 and any(isinstance(item, Part) and item.shape for item in operands)
        operands = [item.full_tensor() if isinstance(item, DTensor) else item for item in operands]
        plain = [i for i, item in enumerate(leaves) if batched and type(item) is Tensor and item.ndim]
        marks = self.ranks.numbers(*(n for i in plain for n in _marks(leaves[i]))) if plain else []
        rows = {i: [row[2 * k] for row in marks] for k, i in enumerate(plain)}
        differing = [i for k, i in enumerate(plain) if len({tuple(row[2 * k : 2 * k + 2]) for row in marks}) > 1]

        def attempt(shares: list[int]) -> Any:
            given = [self._joined(leaves[i], rows[i]) if i in shares else item for i, item in enumerate(operands)]
            return self._run(call, given, key, whole)

        try:
            return attempt(differing)
        except (RuntimeError, ValueError, IndexError) as error:
            if differing == plain or isinstance(error, ExplorerError):
                raise
            return attempt(plain)

    def _joined(self, share: Tensor, rows: list[int]) -> Part:
        """The tensor of which each rank has a share with these many rows."""
        places = self.batches.places
        owners = {self.batches.share_at(at): rank for rank, at in enumerate(places)}
        shape = (sum(rows[rank] for rank in owners.values()), *share.shape[1:])
        layout = Layout.replicated(len(shape)).with_dim(0, self.batches.axes, 1, shape[0], self.ranks.shape)
        if rows == [shape_of(layout.box(shape, self.ranks.shape, at))[0] for at in places]:
            return Part(share.to(self.ranks.device), layout, shape)
        everyone = self.ranks.gather(share.detach().cpu().clone())  # an uneven batch that was flattened
        joined = torch.cat([everyone[rank] for _, rank in sorted(owners.items())])
        return Part(joined.to(self.ranks.device), Layout.replicated(len(shape)), shape)

    def _run(self, call: Callable[..., Any], operands: list[Any], key: Any, whole: bool) -> Any:
        if not whole and any(isinstance(item, Part) and any(item.layout.dims) for item in operands):
            parts = {
                f"args.{i}": item if isinstance(item, Part) else _replicated(item.to(self.ranks.device))
                for i, item in enumerate(operands)
                if isinstance(item, Part | Tensor)
            }
            if traced := self._step(call, operands, parts, key):
                step, output = traced
                seed = self.ranks.first(int(torch.randint(2**62, (), device="cpu"))) if step.is_random else 0
                results = step({name: part.tensor for name, part in parts.items()}, seed)

                def result(name: str, like: Tensor) -> Tensor:
                    tensor = results[f":{name}"]
                    tensor = tensor if f":{name}.gradient" in step.sources else tensor.detach()
                    return self.wrap(tensor, step.layouts[f":{name}"], tuple(like.shape))

                return map_tensors(result, "output", output)[0]
        tensors = [self.whole(item) if isinstance(item, Part) else item for item in operands]
        results = call(*tensors)
        return results if whole else tree_map_only(Tensor, lambda x: self.wrap(*_replicated(x)), results)

    def _step(
        self, call: Callable[..., Any], operands: list[Any], parts: dict[str, Part], key: Any
    ) -> tuple[AutogradProgram, Any] | None:
        given = [parts.get(f"args.{i}", item) for i, item in enumerate(operands)]
        forms = [(*part[1:], part.tensor.dtype, part.tensor.requires_grad) for part in parts.values()]
        others = call_text({str(i): item for i, item in enumerate(given) if not isinstance(item, Part)})
        key = (key, *forms, *others.items(), torch.is_grad_enabled(), torch.is_autocast_enabled(self.ranks.device.type))
        if key not in self._steps:
            if len(self._steps) >= _CALLS_KEPT:
                del self._steps[next(iter(self._steps))]
            self._steps[key] = None
            stand_ins = [_stand_in(item) if isinstance(item, Part) else item for item in given]
            wanted = torch.is_grad_enabled() and any(part.tensor.requires_grad for part in parts.values())
            for training in (True, False) if wanted else (False,):  # an argmax has no backward
                try:
                    with warnings.catch_warnings(action="ignore"):
                        recording = Recording(_Call(call), None)
                        recording.record(stand_ins, {}, None, training, False)
                except NoBackwardError:
                    continue
                except ExplorerError:
                    break
                fixed = {name: part.layout for name, part in parts.items()}
                plan = transfer(self.plan, recording.graph(dict.fromkeys(parts)), fixed)
                self._steps[key] = AutogradProgram(plan, self.ranks), recording.output
                break
        return self._steps[key]


def _replicated(tensor: Tensor) -> Part:
    return Part(tensor, Layout.replicated(tensor.ndim), tuple(tensor.shape))


def _stand_in(part: Part) -> Tensor:
    return torch.empty(part.shape, dtype=part.tensor.dtype, device="meta", requires_grad=part.tensor.requires_grad)


def _marks(tensor: Tensor) -> tuple[int, int]:
    """Its rows, and a checksum that depends on the order of its values."""
    data = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return len(tensor), zlib.crc32(data.cpu().numpy().data)
