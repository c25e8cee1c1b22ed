"""The source that has torchao convert a plan's float8 layers."""

import math

from explorer.errors import ExplorerError
from explorer.fsdp2.source.text import PATTERN, Lines, call, pattern_of, text
from explorer.graph.fp8 import ALIGNMENT, fp8_roles
from explorer.plan.plan import Plan
from explorer.program.instructions import Compute

_Operands = tuple[str, tuple[int, ...], tuple[int, ...]]  # a layer's path, and a rank's shapes of its input and weight


def fp8_lines(plan: Plan) -> Lines:
    """Before tensor parallelism and `fully_shard`, since it replaces the modules."""
    if not (layers := plan.settings.fp8_layers):
        return []
    operands = _operands(plan)
    _check_alignment(operands)
    has_odd_tokens = any(math.prod(x[:-1]) % ALIGNMENT for _, x, _ in operands)  # a weight's gradient sums over them
    mixed = {pattern_of(path) for path in plan.graph.modules if path not in layers}
    names = sorted({path if pattern_of(path) in mixed else pattern_of(path) for path in layers})
    emulate = 'mesh.device_type == "cpu"'
    return [
        "names = {",
        *(f"    {text(name)}," for name in names),
        "}",
        "layers = {",
        "    module",
        "    for name, module in model.named_modules()",
        f"    if name in names or {PATTERN} in names",
        "}",
        *call("config = Float8LinearConfig", emulate=emulate, pad_inner_dim="True" if has_odd_tokens else None),
        "model = convert_to_float8_training(model, config=config, module_filter_fn=lambda module, _: module in layers)",
    ]


def _operands(plan: Plan) -> list[_Operands]:
    graph, program = plan.graph, plan.program
    roles = fp8_roles(graph, plan.settings.fp8_layers)

    def shape(buffer: int) -> tuple[int, ...]:
        value, layout, *_ = program.buffers[buffer]
        return layout.local_shape(graph.value(value).shape, plan.cluster.shape)

    runs = (item for item in program.forward if type(item) is Compute and item.node in roles)
    return [(graph.nodes[item.node].module, shape(item.inputs[0]), shape(item.inputs[1])) for item in runs]


def _check_alignment(operands: list[_Operands]) -> None:
    for path, _, weight in operands:
        if any(size % ALIGNMENT for size in weight):
            raise ExplorerError(
                f"a rank's part of {path!r} is {list(weight)}, and torchao's float8 needs multiples of {ALIGNMENT}. "
                "Use less tensor parallelism, or run the plan with explorer.parallelize(model, plan)."
            )
