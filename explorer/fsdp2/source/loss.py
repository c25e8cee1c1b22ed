"""Whether a loss is a sum over the batch or a mean. Data parallelism in stock PyTorch takes it for a mean."""

from explorer.fsdp2.structure import ModelStructure
from explorer.graph import Node, ops


def sums_over_batch(model: ModelStructure) -> bool:
    """True where every term of the loss is a sum over samples that nothing divides by their number."""
    dims = model.dims
    is_sum: dict[int, bool] = {}  # for each value that was summed over the batch
    for node in model.graph.nodes:
        known = [is_sum[value.id] for value in node.inputs if value.id in is_sum]
        if node.op == "loss":
            return known == [True]
        if factor := dims.factor(node, dims.batch):
            terms = zip(node.outputs, dims.signatures[node.id].outputs, strict=True)
            is_sum.update((value.id, True) for value, term in terms if factor not in term)
        elif known:
            stays = all(known) and _scales(node, dims.batch_size)
            is_sum.update((value.id, stays) for value in node.outputs)
    return False


def _scales(node: Node, batch_size: int) -> bool:
    """Whether the op keeps its result in proportion to the number of samples."""
    name, number = ops.short_name(node.op), node.args.get("other")
    if name in ("mul", "div") and isinstance(number, int | float) and number:
        divisor = abs(number if name == "div" else 1 / number)
        return round(divisor) < batch_size or abs(divisor / batch_size - round(divisor / batch_size)) > 1e-6
    return node.is_view or name in ("add", "sub", "neg", "sum", "to_copy", "clone", "cat")
