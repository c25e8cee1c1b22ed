"""A plan's nodes with repeated blocks folded into one row, as plain data for the views."""

import re

import pandas as pd

from explorer.plan.plan import Plan

TIMES = ["time", "recompute_time", "exposed_comm_time"]
_INDEX = re.compile(r"(?<![^.])\d+(?=[.:]|$)")


def folded_nodes(plan: Plan) -> pd.DataFrame:
    """Nodes that differ only in a module's index share a row, whose `count` and times cover them all.

    Their `name` has a * for that index, so it works as a pin.
    """
    nodes = plan.nodes()
    nodes["placement"] = [tuple(placement.items()) for placement in nodes.placement]
    nodes["pattern"] = [_INDEX.sub("*", name, count=1) for name in nodes.name]
    keys = ["pattern", "op", "phase", "shape", "local_shape", "dtype", "placement"]
    rows = (
        nodes.groupby(keys, sort=False)
        .agg(
            count=("name", "size"),
            name=("name", "first"),
            source=("source", "first"),
            collectives=("collectives", lambda found: max(found, key=len)),
            **{column: (column, "sum") for column in TIMES},
        )
        .reset_index()
    )
    rows["name"] = rows.name.where(rows["count"] == 1, rows.pattern)
    rows["total"] = rows[TIMES].sum(axis=1)
    return rows.drop(columns="pattern")
