"""The changes to torch that hold while a model is traced, and are undone after."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch

from explorer.capture.known import evaluate
from explorer.capture.recorder import Recorder

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def tracing(recorder: Recorder, fused: Mapping[str, Callable[..., Any]]) -> Iterator[dict[int, torch.Tensor]]:
    """Record what runs inside. Yields a table of stand-ins, by the id of the real tensor that each replaces."""
    with _ONE_AT_A_TIME, ExitStack() as stack:
        _keep_fused_ops_whole(stack, recorder, fused)
        _ignore_checkpointing(stack)
        autocast_on_cpu(stack)
        _trust_plain_positions(stack, recorder)
        # Distributions check their arguments by reading their values.
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        # Without this, recurrent layers trace to a kernel that only CPUs have.
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        stack.enter_context(torch.inference_mode(False))
        if torch.get_default_device().type != "cpu":  # as inside `with torch.device("meta")`
            stack.enter_context(torch.device("cpu"))
        # Without this, the gradient of a write through a view is expressed in strides.
        stack.enter_context(torch.autograd._force_original_view_tracking(True))
        stack.enter_context(recorder.fake_mode)
        stack.enter_context(recorder)
        yield stack.enter_context(_StandIns()).by_id


def _keep_fused_ops_whole(stack: ExitStack, recorder: Recorder, fused: Mapping[str, Callable[..., Any]]) -> None:
    """Take over the ops' autograd kernels, which also catches calls made from inside torch."""
    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    thread = threading.get_ident()

    def kernel_for(name: str) -> Callable[..., Any]:
        op = getattr(torch.ops.aten, name).default

        def kernel(*args: Any, **kwargs: Any) -> Any:
            result = fused[name](recorder, *args, **kwargs) if threading.get_ident() == thread else NotImplemented
            if result is NotImplemented:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return result

        return kernel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in fused:
            library.impl(name, kernel_for(name), "AutogradCPU")


def _ignore_checkpointing(stack: ExitStack) -> None:
    """The solver chooses what to recompute, so checkpointed code is traced as a plain call."""

    def no_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    module = torch.utils.checkpoint
    stack.enter_context(patch.object(module, "_checkpoint_without_reentrant_generator", no_hooks))
    stack.enter_context(patch.object(module.CheckpointFunction, "apply", lambda run, _, *args: run(*args)))


def autocast_on_cpu(stack: ExitStack) -> None:
    """The trace is on fake CPU tensors, which `autocast("cuda")` would leave alone."""
    original = torch.autocast.__init__

    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        original(self, device_type, dtype, *args, **kwargs)

    stack.enter_context(patch.object(torch.autocast, "__init__", init))
    if torch.is_autocast_enabled("cuda"):  # around the call of capture()
        stack.enter_context(torch.autocast("cuda"))


def _trust_plain_positions(stack: ExitStack, recorder: Recorder) -> None:
    """When it sees a trace, transformers assumes packed sequences and builds a mask that a real run would not."""
    masking = sys.modules.get("transformers.masking_utils")
    original = getattr(masking, "find_packed_sequence_indices", None)
    if original is None:
        return

    def find(position_ids: torch.Tensor) -> torch.Tensor | None:
        value = recorder.read(position_ids)
        with no_dispatch():
            positions = evaluate(recorder.builder, value, recorder.constants)
            if positions is not None and bool((positions.diff() == 1).all()):
                return None
        return original(position_ids)

    stack.enter_context(patch.object(masking, "find_packed_sequence_indices", find))


class _StandIns(TorchFunctionMode):
    """Swaps in the fake of a weight that was reached through a list or a closure, and keeps everything on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.by_id: dict[int, torch.Tensor] = {}

    def _swap(self, arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(self._swap, arg))
        if isinstance(arg, torch.device) or (isinstance(arg, str) and arg.partition(":")[0] == "cuda"):
            return torch.device("cpu")
        return self.by_id.get(id(arg), arg)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return self._swap(args[0])
        if func is torch.device:
            return func(*args, **kwargs or {})
        return func(*self._swap(args), **{key: self._swap(arg) for key, arg in (kwargs or {}).items()})
