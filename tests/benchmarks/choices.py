"""Whether the layout that is predicted to be fastest is so, in each study of choices.csv. None of them is fitted."""

from tests.benchmarks import parallel_runs, published
from tests.benchmarks.tables import markdown

TARGET = (0.06, 0.2)  # the mean loss, and the worst


def predictions():
    rows = parallel_runs.rows_in(published.FOLDER / "choices.csv")
    times = [float(line[1]) for line in parallel_runs.in_parallel(parallel_runs.predicted, rows)]
    return published.table("choices").assign(predicted=times)


def studies(rows):
    """`loss` is how much longer our choice took than the best, and `blind` the mean of that over all layouts."""

    def judged(own):
        losses = own.step_time_ms / own.step_time_ms.min() - 1
        errors = (own.predicted / own.step_time_ms - 1).abs()
        return {"loss": losses[own.predicted.idxmin()], "blind": losses.mean(), "error": errors.median()}

    return {f"{model} on {gpus} H100s": judged(own) for (model, gpus), own in rows.groupby(["model", "gpus"])}


def table(found):
    lines = [[name, *(f"{share:.1%}" for share in own.values())] for name, own in found.items()]
    losses = [own["loss"] for own in found.values()]
    header = ["Study", "Our choice loses", "A choice at random loses", "Median error of a step"]
    mean = sum(losses) / len(losses)
    return f"{markdown(header, lines)}\n\nThe mean loss is {mean:.1%}, and the worst {max(losses):.1%}."


def is_within_target(found):
    losses = [own["loss"] for own in found.values()]
    return sum(losses) / len(losses) <= TARGET[0] and max(losses) <= TARGET[1]
