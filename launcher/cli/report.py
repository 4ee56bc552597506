"""`pretrain report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The folders of one or more runs.")],
    output: Annotated[
        Path | None,
        typer.Option(help="Write only the page, to here. For several runs: comparison.html.", metavar="FILE"),
    ] = None,
) -> None:
    """Write a run's report, summary and README anew. Given several runs, lay them over one another.

    Example: pretrain report runs/a runs/b
    """
    from launcher.checkpoint.files import replace
    from launcher.errors import InputError
    from launcher.monitor import signatures
    from launcher.monitor.comparison import Comparison
    from launcher.monitor.history import check_is_run, read_history
    from launcher.monitor.liveness import is_running
    from launcher.monitor.page import distinct_names, page_of, recipe_differences
    from launcher.monitor.results import REPORT, write_results
    from launcher.monitor.summary import summarize
    from launcher.monitor.text import plain, show, table

    for run in runs:
        check_is_run(run)
    if output and output.is_dir():
        raise InputError(f"--output is the folder {output}, but must name a file, such as {output / REPORT}.")
    if len(runs) == 1 and output is None:
        write_results(runs[0], running=is_running(runs[0]))
        show(f"Wrote {plain(runs[0] / REPORT)}")
        return

    states = [is_running(run) for run in runs]
    histories = [read_history(run) for run in runs]
    summaries = [summarize(each, running=state) for each, state in zip(histories, states, strict=True)]
    output = output or Path("comparison.html")
    signatures.check_ours(output, signatures.REPORT, "Name another file with --output, or remove it.")
    replace(output, page_of(list(zip(histories, summaries, strict=True))))
    if differences := recipe_differences(histories):
        rows = [(key, *values) for key, values in differences.items()]
        show(table([("", *distinct_names(histories)), *rows]) + "\n")
    for note in Comparison(histories).notes(distinct_names(histories)):
        show(plain(note))
    show(f"Wrote {plain(output)}")
