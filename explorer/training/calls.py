"""Calling a parallelized model: the ranks agree on the call, find its program, and run it."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from explorer.capture.arguments import call_text, digest, map_tensors, mode_of, positional_names
from explorer.capture.recording import Recording
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.graph import Graph
from explorer.graph.dtypes import torch_dtype
from explorer.plan.plan import Plan
from explorer.runtime.collectives.communication import Communication
from explorer.sharding.layout import Layout, Shape
from explorer.training import plan_checks
from explorer.training.batches import Arguments, Batches
from explorer.training.module_copy import state_of
from explorer.training.operations import Operations
from explorer.training.ranks import Ranks
from explorer.training.step import AutogradProgram, converted
from explorer.training.transfer import transfer
from explorer.units import format_bytes

_PROGRAMS_KEPT = 128
_MANY_TRACES = 12
_SETTINGS = (bool, int, float, str, type(None))


class TracedCall(NamedTuple):
    """The program for one kind of call.

    `output` is what the model returns, with meta tensors, and `losses` has the loss's names in it.
    """

    step: AutogradProgram
    output: Any
    losses: list[str]


class Dispatcher:
    """A parallelized model's forward, which finds or makes the program for each call.

    `skeleton` gives the one-device model, on the meta device, that a parallelized one stands for.
    """

    def __init__(
        self,
        plan: Plan,
        ranks: Ranks,
        layouts: dict[str, Layout],
        skeleton: Callable[[nn.Module], nn.Module],
        communication: Communication,
    ) -> None:
        self.plan, self.ranks, self.layouts, self.skeleton = plan, ranks, layouts, skeleton
        self.communication = communication
        self.batches = Batches(plan, ranks.coordinates)
        self.outputs = Operations(plan, ranks, self.batches)
        self.compiled: dict[Any, TracedCall] = {}
        self.traces: Counter[Any] = Counter()  # by the inputs' shapes
        self.first_settings: Any = None
        self._fingerprint = digest(plan_checks.fingerprint(plan.graph))

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.plan.graph.call.arguments.get("use_cache") == "False":  # caches are never returned
            kwargs = {"use_cache": False} | kwargs
        tensors: dict[str, Tensor] = {}
        self.batches.map(tensors.setdefault, model, args, kwargs)
        state = state_of(model)
        wanted = any(tensor.requires_grad for tensor in (*state.values(), *tensors.values()))
        training = torch.is_grad_enabled() and wanted and self.plan.graph.training
        named = dict(zip(positional_names(model, len(args)), args, strict=True)) | kwargs
        outline = {f"the argument {name!r}": text for name, text in call_text(named).items()}
        outline |= {f"the input {name!r}": self.batches.outline(name, tensor) for name, tensor in tensors.items()}
        outline |= {
            "whether gradients are on": str(training),
            "tf32": torch.backends.cuda.matmul.fp32_precision.replace("none", "ieee"),
            "train() and eval(), or autocast": mode_of(model),
        }
        shapes = self._agree(outline, tensors)
        plan_checks.check_tf32(self.plan.tf32)

        key = (tuple(sorted(outline.items())), tuple(sorted(shapes.items())), settings := settings_of(model))
        compiled = self.compiled.pop(key, None)
        # Rank 0 seeds the random ops. Every rank draws, so that their generators stay in step.
        seed = _draw() if compiled and compiled.step.is_random else 0
        replies = self.ranks.numbers(compiled is None, seed)
        if compiled is None or any(missing for missing, _ in replies):
            arguments = self.batches.map(lambda name, x: _stand_in(x, shapes[name]), model, args, kwargs)
            compiled = self._compile(model, arguments, training, settings == self.first_settings)
            self._count_trace(key[1])
            replies = self.ranks.numbers(0, _draw() if compiled.step.is_random else 0)
        self.compiled[key] = compiled
        if len(self.compiled) > _PROGRAMS_KEPT:
            del self.compiled[next(iter(self.compiled))]

        step = compiled.step
        for name, tensor in tensors.items():
            share = tensor.to(self.ranks.device)
            state[name] = converted(share, self.ranks, self.batches.layout(name), step.layouts[name], shapes[name])
        results = step(state, replies[0][1])

        def result(name: str, like: Tensor) -> Tensor:
            if name in compiled.losses:
                return results[":loss"]
            return self.outputs.wrap(results[f":{name}"], step.layouts[f":{name}"], tuple(like.shape))

        return map_tensors(result, "output", compiled.output)

    def _count_trace(self, shapes: object) -> None:
        self.traces[shapes] += 1
        if self.traces[shapes] == _MANY_TRACES and not self.ranks.rank:
            warnings.warn(
                f"the model was traced {_MANY_TRACES} times at one shape, which is slow. If an argument or a module's "
                "attribute changes with each step, make it a tensor input or a buffer. If the shapes are very many, "
                "pad to a multiple of 64.",
                ExplorerWarning,
                stacklevel=2,
            )

    def _agree(self, outline: dict[str, str], tensors: dict[str, Tensor]) -> dict[str, Shape]:
        """The inputs' global shapes. What is wrong with the call is wrong on every rank once this has passed."""
        everyone = self.ranks.numbers(digest(sorted(outline.items())), *self.batches.rows(tensors))
        if other := next((rank for rank, row in enumerate(everyone) if row[0] != everyone[0][0]), None):
            outlines = self.ranks.gather(outline)
            first, second = outlines[0], outlines[other]
            what = next(key for key in first | second if first.get(key) != second.get(key))
            raise ExplorerError(
                f"the ranks disagree on {what}: rank 0 has {first.get(what, 'none')}, and rank {other} has "
                f"{second.get(what, 'none')}.\n  Make the same call on every rank, and pad all shares to one length."
            )
        return self.batches.whole_shapes(tensors, [row[1:] for row in everyone])

    def _compile(self, model: nn.Module, arguments: Arguments, training: bool, unchanged: bool) -> TracedCall:
        planned = self.plan.graph
        with self.ranks.together():
            plan_checks.check_state(model, planned)
            dtype = planned.call.compute_dtype
            recording = Recording(self.skeleton(model), torch_dtype(dtype) if dtype else None, planned.call.rewrites)
            recording.record(*arguments, None, training, _keeps_outputs(planned), planned.call.loss_reads or ())
            graph = recording.graph({name: self.batches.dims[name] for name in recording.inputs})
            if unchanged and _is_the_captured_call(graph, planned):
                plan_checks.check_forward(graph, planned)
            if unchanged and (graph.inputs.keys(), graph.call.arguments) == (
                planned.inputs.keys(),
                planned.call.arguments,
            ):
                plan_checks.check_trained(graph, planned)
            fingerprint = digest(plan_checks.fingerprint(graph))
            plan = self._plan_for(graph, fingerprint)
        fix = "Build the same model, with the same settings and frozen weights, on every rank."
        self.ranks.require_same("the model's graph", f"{len(graph.nodes)} nodes ({fingerprint:x})", fix)
        return TracedCall(AutogradProgram(plan, self.ranks, self.communication), recording.output, recording.losses)

    def _plan_for(self, graph: Graph, fingerprint: int) -> Plan:
        planned = self.plan.graph
        as_planned = all(self.layouts[name] == self.plan.layout(p.node) for name, p in planned.parameters.items())
        if fingerprint == self._fingerprint and as_planned:
            values = {graph.nodes[node].name: data for node, data in graph.constants.items()}
            constants = {node.id: values[node.name] for node in planned.nodes if node.op == "constant"}
            return replace(self.plan, graph=replace(planned, constants=constants))
        plan = transfer(self.plan, graph, self.layouts)
        peak = sum(plan.simulation.peak.values())
        if peak > 1.05 * max(self.plan.memory_budget, self.plan.peak_memory) and not self.ranks.rank:
            warnings.warn(
                f"this call is not the captured one, and is predicted to need {format_bytes(peak)} per GPU, over the "
                f"plan's budget of {format_bytes(self.plan.memory_budget)}.",
                ExplorerWarning,
                stacklevel=2,
            )
        return plan


def settings_of(model: nn.Module) -> tuple[Any, ...]:
    """What a user may change between calls that changes the trace: a dropout's rate, a frozen weight, a hook."""
    settings: list[Any] = []
    for module in model.modules():
        settings += [item for key, item in vars(module).items() if type(item) in _SETTINGS and key != "training"]
        settings += [(id(x), x.is_inference() or x._version) for x in vars(module).values() if type(x) is Tensor]
        settings += [(p.requires_grad, p.dtype) for p in module._parameters.values() if p is not None]
        settings += [(b.shape, b.dtype) for b in module._buffers.values() if b is not None]
        settings += [type(module), str(vars(module).get("_active_adapter"))]  # peft keeps it in a list
        if module is not model:
            settings += [*module._forward_hooks, *module._forward_pre_hooks]
    return tuple(settings)


def _draw() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _stand_in(share: Tensor, shape: Shape) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=share.dtype, device="meta", requires_grad=share.requires_grad)


def _keeps_outputs(graph: Graph) -> bool:
    return {"loss", "output"} <= {node.op for node in graph.nodes}


def _is_the_captured_call(traced: Graph, planned: Graph) -> bool:
    def call(graph: Graph) -> object:
        shapes = {name: graph.nodes[given.node].shape for name, given in graph.inputs.items()}
        return shapes, graph.call.arguments, graph.call.mode, graph.training

    return call(traced) == call(planned)
