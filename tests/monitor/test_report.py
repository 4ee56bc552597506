import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from markdown_it import MarkdownIt
from PIL import Image

from launcher.monitor.curves import MAX_POINTS, charts_of, downsample
from launcher.monitor.history import read_history
from launcher.monitor.report import COLOURS, ChartRenderer
from launcher.monitor.results import write_results
from tests.monitor.folders import Folder, pretrain

HOSTILE = '<script>alert(1)<img src=x onerror="a">{{7*7}} $\\x$ [a](b)|`'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())

    def pictures(self):
        return {
            tag["alt"]: base64.b64decode(tag["src"].removeprefix("data:image/png;base64,"), validate=True)
            for name, tag in self.tags
            if name == "img"
        }


def pixels_of(png, colour):
    picture = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), dtype=int)
    return int((np.abs(picture - list(bytes.fromhex(colour[1:]))).max(axis=2) < 12).sum())


def charts(folder, **options):
    return {chart.name: chart for chart in charts_of(read_history(folder.run), folder.summary(), **options)}


def points(curve):
    return list(zip(curve.x, curve.y, strict=True))


def test_charts_hold_the_runs_numbers_with_restarts_and_rollbacks_marked(folder):
    folder.start().train(4, loss=4.0).evaluate(3.5).save().train(1).start(step=4).train(4, loss=3.0).save()
    folder.train(2, loss=50.0).roll_back(8, seconds=1).train(2, loss=1.0).train(2, loss=2.0).evaluate(1.5)
    found = charts(folder.end("finished", peak_tensor_bytes=3 * 2**20))

    training, validation, undone = found["loss"].curves
    assert list(training.y) == [4] * 4 + [3] * 4 + [1, 1, 2, 2]
    assert (points(validation), points(undone)) == ([(4, 3.5), (12, 1.5)], [(9, 50), (10, 50)])
    assert {name: list(at) for name, at in found["lr"].marks.items()} == {"restart": [4], "rollback": [8]}
    assert [points(curve) for curve in found["loss_by_epoch"].curves] == [
        [(1, 4), (2, 3), (3, 1.5)],
        [(1, 3.5), (3, 1.5)],
    ]
    assert {curve.role: curve.y[0] for curve in found["memory"].curves} == {"training": 3, "plan": 1}
    assert points(charts(folder, axis="tokens")["loss"].curves[1]) == [(400, 3.5), (1200, 1.5)]

    renderer = ChartRenderer()
    with_marks = renderer.draw([found["lr"]])
    without = renderer.draw([found["loss_by_epoch"]])
    assert pixels_of(with_marks, COLOURS[5]) > 50 and pixels_of(without, COLOURS[5]) == 0


def test_metrics_that_the_report_has_never_heard_of_get_charts(folder):
    scores = {"eval_kl": 0.4, "eval_acceptance_rate": 0.7, "eval_loss/web": 2.0, "eval_loss/code": 1.0}
    found = charts(folder.start().train(2, kl=0.5).evaluate(1.5, **scores))
    assert [points(curve) for curve in found["kl"].curves] == [[(1, 0.5), (2, 0.5)], [(2, 0.4)]]
    assert points(found["acceptance_rate"].curves[0]) == [(2, 0.7)]
    assert {curve.label: curve.y[0] for curve in found["eval_loss_by_source"].curves} == {"web": 2, "code": 1}


def test_thinning_keeps_a_spike_of_one_step():
    losses = np.full(100_000, 2.0)
    losses[[54_321, 70_000]] = 9, np.nan
    (curve,) = downsample("", "training", np.arange(100_000.0), losses)
    assert len(curve.x) == MAX_POINTS and (curve.low == 2).all()
    assert curve.high.max() == 9 and abs(curve.x[curve.high.argmax()] - 54_321) < 200


def test_the_page_is_self_contained_and_names_and_samples_stay_text(tmp_path):
    folder = Folder(tmp_path / HOSTILE)
    folder.start().train(3).evaluate(2.0, **{f"eval_loss/{HOSTILE}": 1.0, "eval_loss/b": 1.0, "eval_..": 1.0})
    folder.metrics.samples(
        3, [{"prompt": "p", "text": f"</pre>{HOSTILE}\u202e", "teacher": "by the teacher"}]
    )
    folder.end("failed", message=f"```\n{HOSTILE}")
    (folder.run / "recipe.yaml").write_text(f"output: '{HOSTILE}'")
    write_results(folder.run)

    page = Page((folder.run / "report.html").read_text())
    assert not [tag for tag in page.tags if tag[0] in ("script", "link", "a") or "onerror" in tag[1]]
    assert page.texts.count(HOSTILE) == 2  # The title and the heading.
    row = page.texts.index("prompt")
    cells = ["prompt", "text", "teacher", "p", f"</pre>{HOSTILE}\\u202e", "by the teacher"]
    assert page.texts[row : row + 6] == cells
    assert sorted(page.pictures().values()) == sorted(png.read_bytes() for png in folder.run.glob("curves/*"))
    assert all(pixels_of(page.pictures()["Loss"], colour) > 50 for colour in COLOURS[:2])

    readme = Page(MarkdownIt().enable("table").render((folder.run / "README.md").read_text()))
    linked = [tag.get("src") or tag["href"] for name, tag in readme.tags if name in ("img", "a")]
    assert readme.texts[0] == HOSTILE and "script" not in dict(readme.tags)
    assert "curves/loss.png" in linked and all((folder.run / path).exists() for path in linked)


def test_a_run_without_a_step_or_without_a_finite_loss_has_a_report(tmp_path):
    empty, broken = Folder(tmp_path / "empty").start(), Folder(tmp_path / "broken").start()
    write_results(empty.run)
    write_results(broken.train(1, loss=float("nan"), skipped=True).evaluate(float("inf")).run)
    assert "No step has been trained" in (empty.run / "report.html").read_text()
    assert "not finite" in (broken.run / "report.html").read_text()
    summary = json.loads((broken.run / "summary.json").read_text())
    assert (summary["loss"], summary["best_step"], summary["skipped_steps"]) == (None, None, 1)


def test_two_runs_are_overlaid_with_the_differences_of_their_recipes(tmp_path):
    for name, loss, more in (("a", 3.0, "lr: 0.001"), ("b", 2.0, "lr: 0.002, clip: 1")):
        folder = Folder(tmp_path / name / "run").start().train(5, loss=loss).end("finished")
        (folder.run / "recipe.yaml").write_text(f"output: {name}\nseed: 0\noptimizer: {{{more}}}")
    shown = pretrain("report", "a/run", "b/run", cwd=tmp_path).stdout
    assert [re.split("  +", line.strip()) for line in shown.splitlines()[:4]] == [
        ["a/run", "b/run"],
        ["optimizer.lr", "0.001", "0.002"],
        ["optimizer.clip", "not set", "1"],
        [""],
    ]
    page = Page((tmp_path / "comparison.html").read_text())
    assert {"optimizer.lr", "0.002", "3.0000", "2.0000"} <= set(page.texts) and "seed" not in page.texts
    assert all(pixels_of(page.pictures()["Loss"], colour) > 500 for colour in COLOURS[:2])
    assert not list(tmp_path.glob("*/run/report.html"))


def test_someones_own_readme_is_left_alone(folder):
    (folder.run / "README.md").write_text("My project")
    write_results(folder.start().run, report=False)
    assert (folder.run / "README.md").read_text() == "My project"


def test_the_records_of_a_version_1_run_still_read_the_same(tmp_path):
    """Of a real run that was rolled back and resumed. These files must never be regenerated."""
    run = shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "run")
    stored = json.loads((run / "summary.json").read_text()) | {"checkpoint_step": None}
    (run / "summary.json").unlink()
    write_results(run)
    summary = json.loads((run / "summary.json").read_text())
    assert stored.pop("goodput").items() <= summary["goodput"].items()
    assert stored.items() <= summary.items()
    texts = Page((run / "report.html").read_text()).texts
    assert {"<b>", "RAM of the fullest node"} <= set(texts)
    assert any(text.endswith("Rolled back to step 4.") for text in texts)
