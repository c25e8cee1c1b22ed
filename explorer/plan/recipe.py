"""`Recipe`: a layout in the terms of stock PyTorch, module by module."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from explorer import deferred
from explorer.errors import ExplorerError, one_of
from explorer.hardware import Cluster

RECIPES = ("ddp", "fsdp", "hsdp", "fsdp+tp", "zero1", "zero2")
STYLES = ("column", "column_gathered", "row", "sequence")
CONTEXTS = ("all_gather", "ring", "all_to_all")
_AXES = ("replicate", "shard", "expert_axis")
_TORCH_STYLES = {"ColwiseParallel": "column", "RowwiseParallel": "row", "SequenceParallel": "sequence"}


@dataclass(frozen=True)
class Recipe:
    """What a script does with `fully_shard`, `parallelize_module` and activation checkpointing.

    A module is named by its path, by a glob of paths such as "model.layers.*", or by its class. A glob takes only
    its outermost matches. One name may stand for a list of one.

    With any of `expert_axis`, `context_axis` and `chunked_loss`, the plan runs with `parallelize`, and not `to_torch`.

    Attributes:
        units: The modules that get their own `fully_shard`, beside the root. None means each repeated block.
        reshard_after_forward: Whether the units free their gathered weights after the forward, or which ones do.
            The root never does.
        replicate: The axes over which weights are replicated, as in DDP and hybrid sharding.
        shard: The axes over which they are sharded. None means all that are left.
        tensor_axis: The axis of tensor parallelism. The others split the batch.
        tensor_parallel: Module to "column", "column_gathered" (its output is gathered), "row" or "sequence".
            None, with a `tensor_axis`, means Megatron's layout wherever the model's code allows it.
        checkpoint: The modules whose whole forward runs again in the backward.
        selective_checkpoint: Those that keep attention and every second matmul, and run the rest again.
        no_sync: With gradient accumulation, whether gradients are reduced only in the last micro-step. With
            "all_reduce" they are still reduce-scattered in each, and only the all-reduce over `replicate` waits.
        reshard_after_backward: If False, the root and the units that do not reshard after the forward keep their
            gathered weights until the last micro-step.
        expert_axis: The axes that split the experts of a mixture, and elsewhere do what the other fields say.
            With it, `tensor_axis` splits the sequence between its layers, so that each token is routed once.
        expert_tensor_parallel: Whether `tensor_axis` splits each expert's hidden features too.
        context_axis: The axis that splits the sequence, and shards the weights unless it is in `replicate`.
        context: How attention meets the other ranks' keys and values: "all_gather", "ring", or "all_to_all", which
            splits the heads instead.
        chunked_loss: Whether the output head and its cross entropy run in chunks, so that the logits never exist whole.
        name: What reports call it.
        caveats: Where the price differs from the file that it was read from. Each becomes a note of the plan.

    Example:
        >>> import explorer, torch
        >>> graph = explorer.capture(torch.nn.Linear(64, 32), torch.randn(16, 64), loss_fn=torch.mean)
        >>> hybrid = explorer.Recipe(replicate="node", shard="gpu")
        >>> explorer.solve(graph, explorer.Cluster("h100", {"node": 2, "gpu": 8}), recipe=hybrid).placements["weight"]
        {'node': 'R', 'gpu': 'S(0)'}
    """

    _: KW_ONLY
    units: tuple[str, ...] | None = None
    reshard_after_forward: bool | tuple[str, ...] = True
    replicate: tuple[str, ...] = ()
    shard: tuple[str, ...] | None = None
    tensor_axis: str | None = None
    tensor_parallel: dict[str, str] | None = field(default=None, hash=False)
    checkpoint: tuple[str, ...] = ()
    selective_checkpoint: tuple[str, ...] = ()
    no_sync: bool | Literal["all_reduce"] = False
    reshard_after_backward: bool = True
    expert_axis: tuple[str, ...] = ()
    expert_tensor_parallel: bool = False
    context_axis: str | None = None
    context: str = "all_gather"
    chunked_loss: bool = False
    name: str = ""
    caveats: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.expert_axis is None:
            object.__setattr__(self, "expert_axis", ())
        for name in ("units", "reshard_after_forward", *_AXES, "checkpoint", "selective_checkpoint", "caveats"):
            given = getattr(self, name)
            is_default = given is None and name in ("units", "shard")
            if not is_default and not (isinstance(given, bool) and name == "reshard_after_forward"):
                object.__setattr__(self, name, _names(name, given))
        if not isinstance(self.tensor_axis, str | None) or not isinstance(self.name, str):
            raise ExplorerError(
                f"a Recipe's tensor_axis and name are text, not {self.tensor_axis!r} and {self.name!r}."
            )
        if not isinstance(self.no_sync, bool) and self.no_sync != "all_reduce":
            raise ExplorerError(f"a Recipe's no_sync is True, False or 'all_reduce', not {self.no_sync!r:.80}.")
        for name in ("reshard_after_backward", "chunked_loss", "expert_tensor_parallel"):
            if not isinstance(flag := getattr(self, name), bool):
                raise ExplorerError(f"a Recipe's {name} is True or False, not {flag!r:.80}.")
        if self.expert_tensor_parallel and (not self.expert_axis or self.tensor_axis in (None, *self.expert_axis)):
            raise ExplorerError(
                "expert_tensor_parallel needs an expert_axis, and another axis as the tensor_axis. "
                "An expert axis may have one rank."
            )
        self._check_context()
        if self.tensor_parallel is not None:
            object.__setattr__(self, "tensor_parallel", _styles(self.tensor_parallel))
        if self.tensor_parallel and self.tensor_axis is None:
            raise ExplorerError("the Recipe has tensor_parallel modules and no axis for them. Add tensor_axis='tp'.")
        axes = Counter([*self.replicate, *(self.shard or ()), self.tensor_axis])
        if twice := [axis for axis, count in axes.items() if count > 1]:
            raise ExplorerError(
                f"the Recipe uses the axis {twice[0]!r} twice. Put it in one of replicate, shard and tensor_axis."
            )

    def _check_context(self) -> None:
        object.__setattr__(self, "context", one_of("context", self.context, CONTEXTS))
        if self.context_axis is None:
            if self.context != CONTEXTS[0]:
                raise ExplorerError(
                    f"the Recipe has context={self.context!r} and no axis for it. Add context_axis='cp'."
                )
        elif not isinstance(self.context_axis, str) or self.context_axis == self.tensor_axis:
            raise ExplorerError(
                f"a Recipe's context_axis names one axis, other than tensor_axis, not {self.context_axis!r:.80}."
            )

    @property
    def beyond_stock(self) -> list[str]:
        """What it does that `to_torch` can't write, each with the reason."""
        reasons = {
            "expert parallelism, for which it has no style": self.expert_axis,
            "context parallelism, whose experimental form needs the loop to split its positions and labels": (
                self.context_axis
            ),
            "a chunked loss, which would replace the end of the model's own forward": self.chunked_loss,
        }
        return [reason for reason, is_used in reasons.items() if is_used]

    @classmethod
    def named(cls, name: str, cluster: Cluster) -> "Recipe":
        """One of "ddp", "fsdp", "hsdp", "fsdp+tp", "zero1" and "zero2", on this cluster's axes."""
        name, axes = one_of("recipe", name, RECIPES), tuple(cluster.axis_names)
        if name == "hsdp" and len(axes) < 2:
            raise ExplorerError(
                "'hsdp' replicates on the first axis and shards on the others. Add an axis, or use 'fsdp'."
            )
        return cls(
            reshard_after_forward=name not in ("ddp", "zero1", "zero2"),
            replicate={"ddp": axes, "hsdp": axes[:1]}.get(name, ()),
            tensor_axis=axes[-1] if name == "fsdp+tp" else None,
            no_sync=name == "zero1",
            reshard_after_backward=name not in ("zero1", "zero2"),
            name=name,
        )

    @staticmethod
    def from_config(path: str | os.PathLike[str]) -> "Recipe":
        """The layout of an accelerate or a DeepSpeed file. A warning names each setting that the price leaves out.

        Its axes find their places in the cluster that it is solved on. The plan has a note wherever the file's batch,
        precision or number of GPUs is not the plan's.

        Example:
            >>> import explorer, pathlib, tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     _ = (path := pathlib.Path(folder, "zero.json")).write_text('{"zero_optimization": {"stage": 2}}')
            ...     explorer.Recipe.from_config(path).reshard_after_forward
            False
        """
        return deferred.read_config(path)

    def __str__(self) -> str:
        return self.name or "your recipe"

    def describe(self) -> list[str]:
        """A short sentence for each thing that it does."""
        shard = ("the other axes" if self.replicate or self.tensor_axis else "every axis",)
        uses = {"sharded": shard if self.shard is None else self.shard, "replicated": self.replicate}
        places = [f"{verb} over {' and '.join(axes)}" for verb, axes in uses.items() if axes]
        lines = [f"Weights are {' and '.join(places)}."] if places else []
        if self.expert_axis:
            lines.append(f"Experts are split over {' and '.join(self.expert_axis)}, and tokens are sent to them.")
        if self.expert_tensor_parallel:
            lines.append(f"Each expert's hidden features are split over {self.tensor_axis}.")
        if self.context_axis:
            lines.append(f"Sequences are split over {self.context_axis}, and attention uses {self.context}.")
        if self.chunked_loss:
            lines.append("The output head and its loss run in chunks.")
        if self.units != ():
            lines.append(f"FSDP units: {_listed(self.units or ['each repeated block'])}, and the root.")
            reshard = self.reshard_after_forward
            which = "Every unit but the root" if reshard is True else _listed(reshard) if reshard else "No unit"
            lines.append(f"Resharded after the forward: {which}.")
        if not self.reshard_after_backward:
            lines.append("Weights that stay gathered after the forward stay so until the last micro-step.")
        if self.no_sync:
            lines.append(f"Gradients are {'reduced' if self.no_sync is True else 'all-reduced'} once a step.")
        if self.tensor_axis is not None and self.tensor_parallel is None:
            lines.append(f"Megatron's tensor parallelism over {self.tensor_axis}.")
        for style in STYLES:
            if names := [name for name, chosen in (self.tensor_parallel or {}).items() if chosen == style]:
                lines.append(f"Split by {style.replace('_', ', then ')} over {self.tensor_axis}: {_listed(names)}.")
        for label, modules in (
            ("Checkpointed", self.checkpoint),
            ("Selectively checkpointed", self.selective_checkpoint),
        ):
            lines += [f"{label}: {_listed(modules)}."] if modules else []
        return lines


def _listed(names: Iterable[str]) -> str:
    """Paths that differ only in a number are counted, not listed."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(".".join("*" if part.isdigit() else part for part in name.split(".")), []).append(name)
    return ", ".join(paths[0] if len(paths) == 1 else f"{len(paths)} of {glob}" for glob, paths in groups.items())


def _name(option: str, given: Any) -> str:
    if isinstance(given, type) and option not in _AXES:
        return given.__name__
    if not isinstance(given, str):
        example = "'dp'" if option in _AXES else "'model.layers.*'"
        raise ExplorerError(f"a Recipe's {option} takes names, such as [{example}], not {given!r:.80}.")
    return given


def _names(option: str, given: Any) -> tuple[str, ...]:
    items = given if isinstance(given, list | tuple | set | frozenset) else [given]
    names = [_name(option, item) for item in items]
    return tuple(dict.fromkeys(sorted(names) if isinstance(given, set | frozenset) else names))


def _styles(given: Any) -> dict[str, str]:
    """A script's own plan for `parallelize_module` is read too."""
    if not isinstance(given, Mapping):
        raise ExplorerError(
            f"a Recipe's tensor_parallel maps modules to styles, as in {{'*.up_proj': 'column'}}, not {given!r:.80}."
        )
    styles = {}
    for module, style in given.items():
        kind = type(style).__name__
        if kind.startswith("PrepareModule"):  # where tensors are gathered follows from the other styles
            continue
        if kind == "ColwiseParallel" and style.output_layouts[0].is_replicate():
            style = "column_gathered"
        else:
            style = _TORCH_STYLES.get(kind, style)
        styles[_name("tensor_parallel", module)] = one_of(f"tensor_parallel[{module!r}]", style, STYLES)
    return styles
