"""The cost model's error against the published measurements, as tables and as predicted against measured.

    python -m tests.benchmarks.accuracy [--write] [--figure accuracy.html]

With --write the tables and the picture in docs/accuracy.md are replaced; the picture needs Chromium.
"""

import argparse
import shutil
from pathlib import Path

import plotly.express as px
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tests.benchmarks import fits, published
from tests.benchmarks.tables import PAGE, markdown, write_table

TARGETS = {"Matmuls": (0.07, 0.2), "Collectives": (0.1, 0.25), "Whole steps": (0.1, 0.25)}
MEMORY_TARGET = 0.15


def predictions():
    """For each kind, its rows with `measured`, `predicted` and `left_out`, all in seconds."""
    found = {}
    for name, part, predict in (
        ("Matmuls", fits.kernels, published.matmul_times),
        ("Collectives", fits.links, published.collective_times),
    ):
        rows = published.table(name.lower())
        left_out = fits.left_out(rows, part, predict, fits.random_folds(rows))
        found[name] = rows.assign(measured=rows.time_us, predicted=predict(rows), left_out=left_out)
        found[name][["measured", "predicted", "left_out"]] /= 1e6
    runs = published.steps()
    left_out = fits.left_out(runs, fits.steps, fits.step_times, fits.studies(runs))
    times = {"measured": runs.step_time_ms / 1e3, "predicted": runs.predicted / 1e3, "left_out": left_out / 1e3}
    return found | {"Whole steps": runs.assign(**times)}


def quantiles(rows, column):
    return tuple((rows[column] / rows.measured - 1).abs().quantile([0.5, 0.9]))


def tables(found):
    def line(name, rows):
        pairs = quantiles(rows, "predicted"), quantiles(rows, "left_out")
        return [name, f"{len(rows):,}", *(", ".join(f"{share:.1%}" for share in pair) for pair in pairs)]

    matmuls, collectives, runs = found.values()
    summary = [line("**Matmuls**", matmuls)]
    summary += [line(gpu, rows) for gpu, rows in matmuls.groupby("gpu")]
    summary += [line("**Collectives**", collectives)]
    summary += [
        line("Inside a node", collectives.query("nodes == 1")),
        line("Across nodes", collectives.query("nodes > 1")),
    ]
    summary += [line("**Whole steps**", runs)]
    summary += [line(f"Grade {grade}", rows) for grade, rows in runs.groupby("grade")]
    steps = [
        [
            *(row.id, row.grade, f"{row.measured * 1e3:,.0f}", f"{row.predicted * 1e3:,.0f}"),
            *(f"{time / row.measured - 1:+.0%}" for time in (row.predicted, row.left_out)),
        ]
        for row in runs.itertuples()
    ]
    memory = [
        [row.id, row.peak_active_gib, f"{row.peak_gib:.2f}", f"{row.peak_gib / row.peak_active_gib - 1:+.1%}"]
        for row in runs.dropna(subset="peak_active_gib").itertuples()
    ]
    return {
        "summary": markdown(["Prediction", "Rows", "As shipped", "Held out"], summary),
        "steps": markdown(["Run", "Grade", "Measured, ms", "Predicted, ms", "Error", "Held-out error"], steps),
        "memory": markdown(["Run", "Measured, GiB", "Predicted, GiB", "Error"], memory),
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
            marker = {"color": px.colors.qualitative.D3[gpus.index(gpu) % 10], "size": 3 if len(rows) > 500 else 7}
            points = go.Scatter(x=own.measured, y=own.left_out, text=own.get("id"), mode="markers", marker=marker)
            plot.add_trace(
                points.update(name=gpu, legendgroup=gpu, showlegend=gpu not in shown, opacity=0.75), 1, column
            )
            shown.add(gpu)
    axis = {"type": "log", "dtick": 1, "exponentformat": "SI", "minexponent": 1, "ticksuffix": "s"}
    plot.update_xaxes(title="Measured", **axis).update_yaxes(**axis).update_yaxes(title="Predicted", col=1)
    legend = {"orientation": "h", "y": -0.2, "itemsizing": "constant"}
    title = "Each row as predicted by a fit that left it out. Dotted lines are 25% off."
    return plot.update_layout(template="plotly_white", width=1200, height=520, legend=legend, title=title)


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
    for name, text in tables(found).items():
        print(text, end="\n\n")
        if args.write:
            write_table(name, text)
    figure(found).write_html(args.figure)
    print(f"Wrote {args.figure}.")
    if args.write:
        photograph(args.figure, PAGE.with_suffix(".png"))
    missed = [
        name
        for name, rows in found.items()
        if any(error > target for error, target in zip(quantiles(rows, "left_out"), TARGETS[name], strict=True))
    ]
    runs = found["Whole steps"]
    missed += ["Peak memory"] * bool((runs.peak_gib / runs.peak_active_gib - 1).abs().max() > MEMORY_TARGET)
    return f"Over the target: {', '.join(missed)}." if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
