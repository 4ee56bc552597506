"""Start the doctor's ranks on every node, and gather what they find."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from launcher.doctor.findings import Finding, RankReport, examine
from launcher.doctor.storage import nearest_folder
from launcher.errors import PretrainError
from launcher.launch.attempt import Wishes, attempt, gather
from launcher.launch.nodes import Host, Nodes
from launcher.launch.outcomes import Kind, first_cause
from launcher.launch.processes import raise_file_limit
from launcher.recipe.schema import Recipe, Recovery


def visit(hosts: Sequence[Host], recipe: Recipe | None) -> list[Finding]:
    raise_file_limit()
    with ExitStack() as stack:
        marker = ""
        if recipe:
            with suppress(OSError):  # The ranks will find that the folder cannot be written.
                folder = nearest_folder(Path(recipe.output))
                marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".doctor-")).name
        nodes, wishes = stack.enter_context(closing(Nodes(hosts, Recovery()))), Wishes()
        lost = gather(nodes, wishes)
        findings = [Finding.fail("node", each.message, "Mend it, or leave it out.") for each in lost]
        if nodes.connected and not wishes.reason:
            arguments = [recipe.model_dump_json() if recipe else "", marker]
            outcomes = attempt(nodes, nodes.connected, arguments, wishes)
            if done := sorted((o for o in outcomes if o.kind == Kind.FINISHED), key=lambda o: o.rank or 0):
                findings += examine([RankReport.model_validate_json(outcome.message) for outcome in done])
            if (cause := first_cause(outcomes)).kind != Kind.FINISHED:
                remedy = "Run the doctor on fewer nodes to find the one at fault. NCCL_DEBUG=INFO says more."
                findings.append(Finding.fail("ranks", cause.message, remedy))
    if wishes.reason:
        raise PretrainError(f"The doctor was stopped by {wishes.reason}.")
    return findings
