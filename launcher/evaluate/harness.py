"""Let lm-evaluation-harness build a task's questions once, and keep them in the cache.

It runs in a process of its own, because it reseeds torch, configures logging and imports for many seconds.
"""

import difflib
import glob
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.core.errors import InputError, SettingError
from launcher.core.files import checksum
from launcher.data.cache import name_for, once, read_json, write_json
from launcher.data.prepare_limits import say
from launcher.data.readers.bucket_paths import Location

HARNESS_SUFFIXES = (".yaml", ".yml")
# The defaults of the harness's own command.
_PYTHON_SEED, _NUMPY_SEED, _FEW_SHOT_SEED = 0, 1234, 1234


class Question(NamedTuple):
    pairs: Sequence[tuple[str, str]]
    """Each choice's context and continuation. In some tasks it is the context that differs."""
    lengths: Sequence[int]
    """The characters by which `acc_norm` divides."""
    answers: Sequence[int]


def harness_questions(key: str, task: str, cache: Location) -> list[Question]:
    """Return the questions of a task's name or YAML file. Once they are cached, this needs no network."""
    name = str(Path(task).absolute()) if Path(task).is_file() else task
    path = cache / "tasks" / f"{name_for(name)}.json"

    def find() -> Any:
        built = read_json(path)
        return built if built and built["files"] == _checksums(built["files"]) else None

    def make() -> Any:
        say(f"{key}: building the questions of {task}")
        write_json(path, built := _build_elsewhere(key, name))
        return built

    return [Question(*each) for each in once(path.with_suffix(".lock"), key, find, make)["questions"]]


def _checksums(paths: Any) -> dict[str, str | None]:
    return {path: checksum(Path(path).read_bytes()) if Path(path).is_file() else None for path in paths}


def _build_elsewhere(key: str, task: str) -> Any:
    if find_spec("lm_eval") is None:
        raise SettingError(
            key,
            f"{key} is {task}, which is no file of questions. For a task of lm-evaluation-harness, run: "
            "pip install 'lm-eval>=0.4.13,<0.5'",
        )
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-P", "-m", __name__, task, str(result)]
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
        )
        built = read_json(result)
    if built is None:
        cause = ended.stderr.strip().rpartition("\n")[2] or f"status {ended.returncode}"
        raise SettingError(
            key,
            f"lm-evaluation-harness could not build {task}: {cause}\nIf its dataset cannot be reached from "
            "here, run `pretrain prepare` with this recipe where it can.",
        )
    if "refusal" in built:
        raise SettingError(key, f"{key}: {built['refusal']}")
    return built


def _build(name: str) -> dict[str, object]:
    from lm_eval.tasks import TaskManager

    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    config = Path(name)
    text = config.read_text(errors="replace") if config.is_file() else None
    # Listing its own tasks takes seconds, and of all files only a group's can name them.
    manager = TaskManager(include_defaults=text is None or "group" in text)
    if text is None and name not in manager.all_tasks:
        close = difflib.get_close_matches(name, manager.all_tasks, n=1)
        guess = f" Did you mean {close[0]}?" if close else ""
        raise InputError(f"{name} is neither a file nor a task of lm-evaluation-harness.{guess}")
    loaded = manager.load(name)
    for group in loaded["groups"].values():
        metrics = group.aggregate_metric_list or ()
        if any(each.aggregation != "mean" or not each.weight_by_size for each in metrics):
            raise InputError(
                f"The score of {group.name} is no mean over its questions. Name its tasks one by one."
            )
    tasks = list(loaded["tasks"].values())
    questions = [question for task in tasks for question in _questions(task)]
    if not any(question.answers for question in questions):
        raise InputError(f"{name} has no questions with known answers.")
    data_files = [(task.config.dataset_kwargs or {}).get("data_files") for task in tasks]
    files = list(_local_files(data_files))
    if text is not None:
        # The files beside it that it may name with `include` or `!function`.
        beside = (each for each in sorted(config.parent.iterdir()) if each.stem in text and each.is_file())
        files += [str(each) for each in beside if each.suffix in ("", ".py", *HARNESS_SUFFIXES)]
        files.append(str(config))
    return {"files": _checksums(files), "questions": questions}


def _questions(task: Any) -> Iterator[Question]:
    if task.OUTPUT_TYPE != "multiple_choice":
        raise InputError(
            f"{task.task_name} is of the type {task.OUTPUT_TYPE}, not multiple_choice. Run the harness "
            "itself on an export."
        )
    if task.get_config("num_fewshot") is None:
        task.set_config(key="num_fewshot", value=0)
    task.set_fewshot_seed(seed=_FEW_SHOT_SEED)
    task.build_all_requests()
    task._metric_fn_list.setdefault("acc", None)  # It reports only the metrics that its config lists.
    by_question: dict[int, list[Any]] = {}
    for request in task.instances:
        by_question.setdefault(request.doc_id, []).append(request)
    for requests in by_question.values():
        document = requests[0].doc
        choices = task.doc_to_choice(document)
        # Ask the task itself which answers are right, by letting each choice in turn be the likeliest.
        scores = (
            [(-1.0 if n == best else -2.0, False) for n in range(len(requests))]
            for best in range(len(choices))
        )
        marks = [task.process_results(document, each) for each in scores]
        if task.config.process_results and any(each.get("acc") not in (0, 1) for each in marks):
            raise InputError(f"{task.task_name} has a score of its own. Run the harness itself on an export.")
        answers = [n for n, each in enumerate(marks) if each["acc"]]
        yield Question(
            [each.args for each in requests[: len(choices)]], [len(each) for each in choices], answers
        )


def _local_files(data_files: Any) -> Iterator[str]:
    if isinstance(data_files, str):
        yield from (str(Path(path).absolute()) for path in glob.glob(data_files, recursive=True))  # noqa: PTH207
    else:
        for each in data_files.values() if isinstance(data_files, Mapping) else data_files or ():
            yield from _local_files(each)


if __name__ == "__main__":
    try:
        outcome = _build(sys.argv[1])
    except InputError as error:
        outcome = {"refusal": str(error)}
    Path(sys.argv[2]).write_text(json.dumps(outcome))
