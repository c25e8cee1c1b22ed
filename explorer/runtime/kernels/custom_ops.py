"""Which ops a replay may call, and getting a user's own ops to the ranks."""

import contextlib
import importlib
import pickle
from typing import NamedTuple

import torch

from explorer.errors import ExplorerError
from explorer.graph import Graph, ops
from explorer.runtime.kernels.dispatch import KERNELS
from explorer.sharding.signature import rule_for


class Definition(NamedTuple):
    """What a rank needs to define a user's op. `function` is a pickle of the op's Python kernel, where it has one."""

    op: str
    schema: str
    function: bytes | None


def check_ops(graph: Graph) -> None:
    """A plan file may call ops that have a rule, and those that this process has captured or registered."""
    for op in sorted({node.op for node in graph.nodes if node.is_op} - KERNELS.keys()):
        operator = ops.torch_op(op)
        if operator is None or operator._schema.is_mutable or not (op in ops.TRUSTED or rule_for(op)):
            raise ExplorerError(
                f"the plan calls {op!r:.80}, which is not an op that Explorer knows. If it is yours and you trust the "
                "plan, import the module that defines it and call explorer.register_op() on it; "
                "from a shell, pass that module to --import."
            )


def definitions(graph: Graph) -> list[Definition]:
    """An op that was defined in a notebook or a script can't be imported by the ranks, so its kernel is sent."""
    definitions = []
    for op in sorted({node.op for node in graph.nodes if node.is_op and not ops.is_built_in(node.op)}):
        import cloudpickle

        custom = torch._library.custom_ops.OPDEFS.get("::".join(op.split(".")[:2]))
        try:
            definitions.append(
                Definition(op, custom._schema, cloudpickle.dumps(custom._init_fn))
                if custom
                else Definition(op, "", None)
            )
        except (TypeError, pickle.PicklingError) as error:
            raise ExplorerError(
                f"the kernel of {op} can't be sent to the ranks ({error}). Keep such objects out of its globals."
            ) from error
    return definitions


def define(definition: Definition) -> None:
    namespace, name, _ = definition.op.split(".")
    function = definition.function and pickle.loads(definition.function)
    if function and ops.torch_op(definition.op) is None:
        torch.library.define(f"{namespace}::{name}", definition.schema)
        torch.library.impl(f"{namespace}::{name}", "default", function)
    elif not function:
        with contextlib.suppress(ImportError):  # a library's ops usually bear its name
            importlib.import_module(namespace)
