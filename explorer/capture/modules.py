"""Recording each module's calls while a model is traced."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from explorer.capture.recorder import Recorder
from explorer.graph.modules import Module, ModuleCall

Versions = list[tuple[torch.Tensor, int]]


class ModuleLog:
    """The calls of each module during one trace. Its hooks come off when `stack` closes."""

    def __init__(self, model: nn.Module, recorder: Recorder, stack: ExitStack) -> None:
        self._recorder = recorder
        self._modules = dict(model.named_modules())
        self._running: list[tuple[int, int, dict[str, int], Versions]] = []
        self._calls: dict[str, list[tuple[ModuleCall, Versions]]] = {path: [] for path in self._modules}
        for path, module in self._modules.items():
            stack.enter_context(module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(partial(self._leave, path)))

    def modules(self) -> dict[str, Module]:
        return {
            path: Module(
                type(module).__name__,
                _base(module),
                getattr(vars(module).get("config"), "use_cache", None) is True,
                tuple(call._replace(overwritten=_changed(results)) for call, results in self._calls[path]),
            )
            for path, module in self._modules.items()
        }

    def _tensors(self, items: dict[Any, Any]) -> tuple[dict[str, int], Versions]:
        # Reading a tensor could add nodes, so this only looks at what the recorder already holds.
        slots = self._recorder._slots
        traced = {str(key): item for key, item in items.items() if id(item) in slots}
        values = {key: slots[id(tensor)][1].value.id for key, tensor in traced.items()}
        with torch._C.DisableTorchFunction():
            return values, [(tensor, tensor._version) for tensor in traced.values() if not tensor.is_inference()]

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        start = len(self._recorder.builder.producer)
        self._running.append((start, len(args), *self._tensors(dict(enumerate(args)) | kwargs)))

    def _leave(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        start, positional, inputs, arguments = self._running.pop()
        returned = len(output) if type(output) is tuple else 0 if isinstance(output, torch.Tensor) else -1
        outputs, results = self._tensors(dict(enumerate(output if returned > 0 else [output])))
        stop = len(self._recorder.builder.producer)
        call = ModuleCall(start, stop, positional, inputs, returned, outputs, _changed(arguments), False)
        self._calls[path].append((call, results))


def _changed(versions: Versions) -> bool:
    with torch._C.DisableTorchFunction():
        return any(tensor._version != version for tensor, version in versions)


def _base(module: nn.Module) -> Literal["", "linear", "embedding", "container"]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return "container"
    return "linear" if isinstance(module, nn.Linear) else "embedding" if isinstance(module, nn.Embedding) else ""
