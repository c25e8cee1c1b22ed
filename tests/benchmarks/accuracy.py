"""The cost model's error against the published measurements, as tables and as predicted against measured.

    python -m tests.benchmarks.accuracy [--write] [--figure accuracy.html]

With --write the tables and the picture in docs/accuracy.md are replaced; the picture needs Chromium.
"""

import argparse
import operator
import shutil
from pathlib import Path

import plotly.express as px
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tests.benchmarks import choices, fits, kernel_fits, published, steps
from tests.benchmarks.tables import PAGE, markdown, write_table

TARGETS = {  # the median and the 90th percentile, held out
    "Matmuls": (0.07, 0.2),
    "Collectives": (0.1, 0.25),
    steps.OLDER: (0.07, 0.2),
    steps.DENSE: (0.07, 0.18),
    steps.MIXTURES: (0.15, 0.3),
    "Peak of live tensors": (0.04, 0.1),
}
_KERNELS = {"fp8": "Float8 layers", "grouped": "Grouped matmuls", "layers": "Layers of experts", "loss": "Chunked loss"}
_DRAWN = ("Matmuls", "Attention", "Collectives", "Whole steps")


def predictions():
    """For each kind, its rows with `measured`, `predicted` and `left_out`. Times are in seconds."""
    found = {}
    for name, rows, part, predict in (
        ("Matmuls", published.table("matmuls"), fits.kernels, published.matmul_times),
        ("Attention", kernel_fits.rows_of("attention"), kernel_fits.attention, kernel_fits.times),
        ("Others", kernel_fits.rows_of(*kernel_fits.OTHERS), kernel_fits.others, kernel_fits.times),
        ("Collectives", published.table("collectives"), fits.links, published.collective_times),
    ):
        left_out = fits.left_out(rows, part, predict, fits.random_folds(rows))
        found[name] = rows.assign(measured=rows.time_us, predicted=predict(rows), left_out=left_out)
        found[name][["measured", "predicted", "left_out"]] /= 1e6
    runs = steps.steps()
    left_out = fits.left_out(runs, fits.steps, steps.step_times, runs.study.to_numpy())
    times = {"measured": runs.step_time_ms / 1e3, "predicted": runs.predicted / 1e3, "left_out": left_out / 1e3}
    return found | {"Whole steps": runs.assign(**times, gpu=runs.entry)}


def groups(found):
    """The rows behind each line of the summary."""
    runs, collectives = found["Whole steps"], found["Collectives"]
    memory = runs.dropna(subset="live_gib")
    return {
        "Matmuls": found["Matmuls"],
        "Attention, forward": found["Attention"].query("direction == 'forward'"),
        "Attention, backward": found["Attention"].query("direction == 'backward'"),
        **{name: found["Others"][found["Others"].kind == kind] for kind, name in _KERNELS.items()},
        "Collectives": collectives,
        "Collectives across nodes": collectives.query("nodes > 1"),
        **{name: runs[runs.group == name] for name in (steps.OLDER, steps.DENSE, steps.MIXTURES)},
        "Peak of live tensors": memory.assign(
            measured=memory.live_gib, predicted=memory.peak_gib, left_out=memory.peak_gib
        ),
    }


def quantiles(rows, column):
    return tuple((rows[column] / rows.measured - 1).abs().quantile([0.5, 0.9]))


def tables(found):
    def cells(rows):
        pairs = quantiles(rows, "predicted"), quantiles(rows, "left_out")
        return [f"{len(rows):,}", *(", ".join(f"{share:.1%}" for share in pair) for pair in pairs)]

    def study(rows):
        errors = rows.left_out / rows.measured - 1
        span = " to ".join(dict.fromkeys(f"{error:+.0%}" for error in (errors.min(), errors.max())))
        return [f"`{rows.id.iloc[0]}`", rows.entry.iloc[0], len(rows), f"{errors.median():+.0%}", span]

    runs, header = found["Whole steps"], ["Rows", "As shipped", "Held out"]
    kinds = runs.groupby(runs.traits.map(lambda traits: ", ".join(traits) or "none"))
    return {
        "summary": markdown(["Prediction", *header], [[name, *cells(rows)] for name, rows in groups(found).items()]),
        "traits": markdown(
            ["Traits", "Studies", *header], [[name, own.study.nunique(), *cells(own)] for name, own in kinds]
        ),
        "steps": markdown(
            ["Its first run", "GPU", "Runs", "Median error", "Range"],
            sorted(study(own) for _, own in runs.groupby("study")),
        ),
    }


def figure(found):
    plot = make_subplots(1, len(found), subplot_titles=list(found), horizontal_spacing=0.06)
    gpus, shown = sorted({gpu for rows in found.values() for gpu in rows.gpu}), set()
    for column, rows in enumerate(found.values(), 1):
        low, high = rows.measured.min() / 1.5, rows.measured.max() * 1.5
        for factor, dash in ((1, "solid"), (1.25, "dot"), (0.75, "dot")):
            line = {"color": "gray", "width": 1, "dash": dash}
            plot.add_scatter(
                x=[low, high],
                y=[low * factor, high * factor],
                mode="lines",
                line=line,
                showlegend=False,
                row=1,
                col=column,
            )
        for gpu, own in rows.groupby("gpu"):
            marker = {"color": px.colors.qualitative.Dark24[gpus.index(gpu) % 24], "size": 3 if len(rows) > 500 else 7}
            points = go.Scatter(x=own.measured, y=own.left_out, text=own.get("id"), mode="markers", marker=marker)
            plot.add_trace(
                points.update(name=gpu, legendgroup=gpu, showlegend=gpu not in shown, opacity=0.75), 1, column
            )
            shown.add(gpu)
    axis = {"type": "log", "dtick": 1, "exponentformat": "SI", "minexponent": 1, "ticksuffix": "s"}
    plot.update_xaxes(title="Measured", **axis).update_yaxes(**axis).update_yaxes(title="Predicted", col=1)
    legend = {"orientation": "h", "y": -0.2, "itemsizing": "constant"}
    title = "Each row as predicted by a fit that left it out. Dotted lines are 25% off."
    return plot.update_layout(template="plotly_white", width=1400, height=520, legend=legend, title=title)


def photograph(page, picture):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.set_default_timeout(240_000)
        tab.goto(page.resolve().as_uri())
        tab.locator(".main-svg").first.screenshot(path=picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--figure", type=Path, default="accuracy.html")
    args, found = parser.parse_args(), predictions()
    chosen = choices.studies(choices.predictions())
    for name, text in (tables(found) | {"choices": choices.table(chosen)}).items():
        print(text, end="\n\n")
        if args.write:
            write_table(name, text)
    figure({name: found[name] for name in _DRAWN}).write_html(args.figure)
    print(f"Wrote {args.figure}.")
    if args.write:
        photograph(args.figure, PAGE.with_suffix(".png"))
    errors = {name: quantiles(rows, "left_out") for name, rows in groups(found).items() if name in TARGETS}
    missed = [name for name, pair in errors.items() if any(map(operator.gt, pair, TARGETS[name]))]
    missed += ["Choices"] * (not choices.is_within_target(chosen))
    return f"Over the target: {'; '.join(missed)}." if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
