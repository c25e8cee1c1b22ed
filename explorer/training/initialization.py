"""Running a model's own one-device initialization, with no rank holding more than a few whole weights."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from explorer.capture.arguments import digest
from explorer.errors import ExplorerError
from explorer.sharding.layout import Layout
from explorer.training import adapters
from explorer.training.paging import Page, Pager
from explorer.training.ranks import Ranks
from explorer.training.twin import like, names_of, state_of, twin


def initialize(
    model: nn.Module, ranks: Ranks, layouts: Mapping[str, Layout], known: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], nn.Module]:
    """This rank's part of each tensor that the initialization sets, and the twin of the model that it ran on.

    The `known` parts keep their values, and the code may read them.
    """
    pager, names, pages, tensors = Pager(ranks), names_of(model), {}, {}
    for name, tensor in state_of(model).items():
        pages[name] = Page(tuple(tensor.shape), tensor.dtype, layouts.get(name), known.get(name), name in known)
        tensors[id(tensor)] = like(tensor, pager.new(pages[name]))
        tensors[id(tensor)]._is_hf_initialized = name in known  # type: ignore[attr-defined]
    working = twin(model, lambda tensor: tensors[id(tensor)])
    before = state_of(working)
    places = {alias: _place(working, alias) for aliases in names.values() for alias in aliases}

    def assigned(old: Tensor | None, new: Tensor) -> Tensor:
        page = None if old is None else pager.page_of(old)
        if old is None or page is None or page.layout is None or new.shape != old.shape:
            return new
        return old if page.locked else pager.adopt(new, page.layout)

    def is_unset(tensor: Tensor) -> bool:
        page = pager.page_of(tensor) if isinstance(tensor, Tensor) else None
        return page is not None and not (page.written or page.locked) and tensor.numel() > 0

    def registered(module: nn.Module, name: str, new: nn.Parameter | None) -> None:
        if new is not None and (kept := assigned(module._parameters.get(name), new)) is not new:
            with torch._C.DisableTorchFunction():
                new.data = kept.data

    with nn.modules.module.register_module_parameter_registration_hook(registered), torch.no_grad():
        with _drawing_as_the_first_rank(ranks), pager.watching(assigned):
            _run(working, {id(before[name]) for name in names if name not in known}, is_unset)
        parts = {}
        for name in names:
            if name not in known:
                now = [getattr(*places[alias]) for alias in names[name]]
                tensor = next((tensor for tensor in reversed(now) if tensor is not before[name]), before[name])
                if not is_unset(tensor):
                    parts[name] = _part(name, tensor, pages[name], layouts.get(name), pager)
    return parts, working


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _part(name: str, tensor: Any, planned: Page, layout: Layout | None, pager: Pager) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.shape != planned.shape:
        found = f"{list(tensor.shape)} on {tensor.device}" if isinstance(tensor, Tensor) else repr(tensor)
        raise ExplorerError(
            f"the initialization sets {name} to {found}, but it was built with the shape {list(planned.shape)}. "
            "Assign a real tensor of that shape."
        )
    layout = layout or Layout.replicated(tensor.ndim)
    part = pager.shard(tensor, layout).to(planned.dtype, copy=not any(layout.dims))
    for axis, size in enumerate(pager.ranks.shape):  # in case the code drew from a generator of its own
        if size > 1 and layout.placement(axis) == "R" and part.numel():
            dist.broadcast(part.view(-1).view(torch.uint8), group=pager.ranks.mesh.get_group(axis), group_src=0)
    return part


def _run(model: nn.Module, wanted: set[int], is_unset: Callable[[Tensor], bool]) -> None:
    """First what the constructors would have done, and then the outermost initializers that the user wrote."""
    constructors: dict[nn.Module, Callable[[], object]] = {}
    own: dict[nn.Module, Callable[[], object]] = {}

    def if_left_out(module: nn.Module, reset: Callable[[], object]) -> None:
        if (tensors := list(module.parameters())) and all(map(is_unset, tensors)):
            reset()

    def visit(module: Any, covered: bool, in_transformers: bool) -> None:
        if not any(id(tensor) in wanted for tensor in state_of(module).values()):
            module._is_hf_initialized = True
            return
        vars(module).pop("_is_hf_initialized", None)
        if not covered and (initializer := _own_initializer(module, in_transformers)):
            own[module] = initializer
        if is_transformers(module) and not in_transformers:
            constructors[module] = module.initialize_weights
        for child in module.children():
            visit(child, covered or module in own, in_transformers or is_transformers(module))
        if reset := _method(module, "reset_parameters") or _method(module, "_reset_parameters"):
            constructors.setdefault(module, partial(if_left_out, module, reset) if in_transformers else reset)

    visit(model, False, False)
    try:
        # With the same seed, `init_weights` then draws what it would draw on a model that was already built.
        with _other_draws(enabled=bool(own)):
            for initializer in constructors.values():
                initializer()
        for initializer in own.values():
            initializer()
        adapters.initialize(model, wanted)
    except ExplorerError:
        raise
    except Exception as error:
        raise ExplorerError(
            f"the model's initialization raised {error!r}. Check that `model.init_weights()` runs on one device."
        ) from error


def _method(module: nn.Module, name: str) -> Any:
    """Not through `__getattr__`, by which peft's wrappers offer the methods of the model inside."""
    return getattr(module, name) if hasattr(type(module), name) or name in vars(module) else None


def _own_initializer(module: nn.Module, in_transformers: bool) -> Callable[[], object] | None:
    if method := _method(module, "init_weights"):
        return None if getattr(method, "__module__", "").startswith("transformers.") else method
    if (method := _method(module, "_init_weights")) and not (in_transformers or is_transformers(module)):
        return partial(module.apply, method) if inspect.signature(method).parameters else method
    return None


def is_transformers(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


@contextmanager
def _other_draws(enabled: bool) -> Iterator[None]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices, enabled=enabled):
        if enabled:
            seed = digest(torch.get_rng_state().tolist())
            torch.default_generator.manual_seed(seed)
            for _ in devices:
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _drawing_as_the_first_rank(ranks: Ranks) -> Iterator[None]:
    """Ranks that were seeded alike stay alike. One that was seeded apart gets its own generators back."""
    generators: list[tuple[Any, Any]] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
    generators.append((torch.get_rng_state, torch.set_rng_state))
    if ranks.device.type == "cuda":
        generators.append((torch.cuda.get_rng_state, torch.cuda.set_rng_state))
    own = [get() for get, _ in generators]
    first = ranks.first(own)
    for (_, put), state in zip(generators, first, strict=True):
        put(state)
    try:
        with torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext():
            yield
    finally:
        for (_, put), mine, theirs in zip(generators, own, first, strict=True):
            if not (torch.equal(mine, theirs) if isinstance(mine, Tensor) else repr(mine) == repr(theirs)):
                put(mine)
