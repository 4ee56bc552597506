"""Reports keep people's notes and never overwrite their files."""

import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from PIL import Image

from launcher.cli.plan import plan
from launcher.cli.status import report
from launcher.core.errors import InputError
from launcher.launch.watch import request_stop
from launcher.monitor.results import write_results

RELEASED = Path(__file__).with_name("version-1-readme")
TABLE = "| Seed | Loss |\n| --- | --- |\n| 1 | 2.5 |"
CODE = "## My notes\n\n    python plot.py\n\n\nCafé."


def annotate(readme):
    text = readme.read_text()
    assert "\n\n## Curves" in text and "\n\n## Files" in text
    text = text.replace("\n\n## Curves", f"\n\n{TABLE}\n\n## Curves")
    text = text.replace("\n![Learning rate]", "\nThe spike was bad data.\n![Learning rate]")
    text = text.replace("| Restarts | 0 |", "| Restarts | 0 (lucky) |")
    readme.write_text(f"On top.\n{text}{CODE}\n")


def assert_annotated(text):
    notes = ["On top.", "| Restarts | 0 (lucky) |", TABLE, "## Curves", "The spike was", "## Files", CODE]
    assert [text.count(note) for note in notes] == [1] * len(notes)
    assert sorted(notes, key=text.index) == notes and text.startswith("On top.\n")
    for generated in ("Its status is", "| Step |", "| Last heard of |", "![Loss]", "[summary.json]"):
        assert text.count(generated) == 1, generated


def test_notes_stay_in_their_sections_while_the_figures_change(folder):
    write_results(folder.start().train(3).end("stopped").run)
    annotate(readme := folder.run / "README.md")
    write_results(folder.start(3).train(2).end("finished").run)
    assert_annotated(first := readme.read_text())
    assert "| Step | 5 of 20" in first and "**finished**" in first
    write_results(folder.run, report=False)
    write_results(folder.run)
    assert readme.read_text() == first


def test_notes_survive_in_a_readme_that_the_first_release_wrote(tmp_path):
    """The stored files must never be regenerated."""
    run = shutil.copytree(RELEASED, tmp_path / "run")
    annotate(run / "README.md")
    with (run / "timeline.jsonl").open("a") as timeline:
        timeline.write('{"time": 2e9, "event": "end", "status": "finished", "step": 9}\n')
    write_results(run)
    assert_annotated(text := (run / "README.md").read_text())
    assert "| Step | 9 " in text and "To resume" not in text and "pretrain run" not in text


def test_an_editors_encoding_and_line_ends_make_no_notes(folder):
    write_results(folder.start().train(3).end("stopped").run, report=False)
    readme = folder.run / "README.md"
    readme.write_bytes(b"\xef\xbb\xbf" + readme.read_bytes().replace(b"\n", b"\r\n") + b"caf\xe9\r\n")
    write_results(folder.start(3).train(1).end("finished").run, report=False)
    assert [readme.read_bytes().count(part) for part in (b"# run", b"| Step |", b"caf\xe9")] == [1, 1, 1]


@pytest.mark.parametrize("name", ["summary.json", "report.html"])
def test_a_report_refuses_to_overwrite_someones_file(folder, name):
    (folder.run / name).write_text('{"status": "mine"}')
    with pytest.raises(InputError, match=name):
        write_results(folder.start().train(1).run)
    assert (folder.run / name).read_text() == '{"status": "mine"}'


def test_someones_chart_stays_and_ours_are_redrawn(folder):
    write_results(folder.start().train(2).run)
    Figure(figsize=(5.6, 3.1), dpi=150).savefig(folder.run / "curves/loss.png")
    mine, ours = ((folder.run / f"curves/{name}.png").read_bytes() for name in ("loss", "lr"))
    write_results(folder.train(2).run)
    assert (folder.run / "curves/loss.png").read_bytes() == mine
    assert (folder.run / "curves/lr.png").read_bytes() != ours


def test_an_earlier_releases_rgb_chart_is_redrawn(folder):
    chart = folder.run / "curves/loss.png"
    chart.parent.mkdir(parents=True)
    Image.new("RGB", (840, 465)).save(chart)
    earlier = chart.read_bytes()
    write_results(folder.start().train(2).run)
    assert chart.read_bytes() != earlier


def test_a_request_to_stop_replaces_only_an_earlier_request(tmp_path):
    request_stop(tmp_path)
    request_stop(tmp_path)
    (tmp_path / "stop").write_text("#!/bin/sh\n")
    with pytest.raises(InputError, match="stop was not written by"):
        request_stop(tmp_path)
    assert (tmp_path / "stop").read_text() == "#!/bin/sh\n"


def test_a_page_replaces_only_an_earlier_page_of_its_kind(folder, tmp_path):
    run = folder.start().train(1).end("stopped").run
    commands = {
        "report": lambda page: report([run], page),
        "plan": lambda page: plan(model="125m", gpu="h100-sxm", gpus=1, html=page),
    }
    for name, write in commands.items():
        write(tmp_path / name)
        write(tmp_path / name)
    for write, other in zip(commands.values(), ("plan", "report"), strict=True):
        before = (tmp_path / other).read_bytes()
        with pytest.raises(InputError, match=f"{other} was not written by"):
            write(tmp_path / other)
        assert (tmp_path / other).read_bytes() == before
