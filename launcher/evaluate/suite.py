"""Open what a run scores besides its validation data: further sets, and multiple-choice tasks.

Tasks are tokenised, cut and scored as lm-evaluation-harness does, to give the same scores. Imports no torch.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.core.commits import Commits
from launcher.core.errors import InputError, SettingError
from launcher.data.cache import cache_folder, name_for
from launcher.data.corpus import WholeSource, open_scored
from launcher.data.own_dataset import SOURCE
from launcher.data.prepare_limits import PrepareLimits
from launcher.data.readers.files import File, Span, is_unicode, suffix_of
from launcher.data.readers.formats import Kind, kind_by_name
from launcher.data.readers.records import BadRecord, Fields, json_records
from launcher.data.sources import VALIDATION, check_source, sources_to_read
from launcher.data.split import Split, validation_rows
from launcher.data.tokenizer import Tokenizer
from launcher.evaluate.harness import HARNESS_SUFFIXES, Question, harness_questions
from launcher.recipe.schema import Recipe
from launcher.recipe.sections import Eval, Source

log = logging.getLogger(__name__)

Rows = Sequence[NDArray[np.int64]]
"""Samples in their stored form, the same on every rank."""

_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", ".csv", ".parquet", *HARNESS_SUFFIXES)
_EXAMPLE = '{"context": "...", "choices": [" a", " b"], "answer": 0}'


class Row(NamedTuple):
    """One input of the model. Choices of a single token share theirs."""

    tokens: NDArray[np.int32]
    targets: NDArray[np.int32]
    """[count, 3]: a position, the token that should follow it, and the number of its request."""


@dataclass(frozen=True)
class Task:
    questions: Sequence[Question]
    requests: Sequence[Sequence[int]]
    """The request number of each question's choices. Equal ones share a number, so that they tie exactly."""
    rows: Sequence[Row]
    """Longest first."""

    @property
    def request_count(self) -> int:
        return 1 + max(map(max, self.requests))

    @property
    def fingerprint(self) -> str:
        return name_for(self.questions)

    def scores(self, log_probabilities: NDArray[np.float64]) -> dict[str, float]:
        """Score the task, given each request's summed log-probability."""
        right = right_by_length = nats = text_bytes = 0.0
        for question, requests in zip(self.questions, self.requests, strict=True):
            own = log_probabilities[list(requests)]
            with np.errstate(divide="ignore"):  # Some of the harness's tasks have an empty choice.
                normalised = own / np.array(question.lengths)
            right += 1 if own.argmax() in question.answers else 0
            right_by_length += 1 if normalised.argmax() in question.answers else 0
            for answer in question.answers[:1]:
                nats -= own[answer]
                text_bytes += len(question.pairs[answer][1].encode())
        # A diverged model has no likeliest choice.
        count = math.nan if np.isnan(log_probabilities).any() else len(self.questions)
        return {
            "acc": right / count,
            "acc_norm": right_by_length / count,
            "bits_per_byte": float(nats / math.log(2) / text_bytes),
        }


@dataclass(frozen=True)
class Suite:
    sets: Mapping[str, Rows] = field(default_factory=dict)
    tasks: Mapping[str, Task] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        sets = {name: [len(rows), rows[0].tolist(), rows[-1].tolist()] for name, rows in self.sets.items()}
        return name_for([sets, {name: task.fingerprint for name, task in self.tasks.items()}])


def check_suite(settings: Eval) -> None:
    """Refuse missing files and bad settings, without reading any data."""
    for key, source in settings.keyed_sets().items():
        check_source(key, source)
    for name, task in settings.tasks.items():
        _check_task(f"eval.tasks.{name}", task)


def open_sets(
    recipe: Recipe, tokenizer: Tokenizer | None, vocab: int, limits: PrepareLimits, commits: Commits
) -> dict[str, Rows]:
    """Choose each set's rows as for a validation source. One that is shorter than a sample is padded."""
    sources, seq_len = recipe.eval.keyed_sets(), recipe.data.seq_len
    if not sources:
        return {}
    _warn_of_training_files(recipe)
    streams = open_scored(sources, recipe.data, tokenizer, vocab, limits, commits)
    return {
        name: validation_rows({"": Split(stream, 1)}, seq_len, recipe.eval.tokens)[""]
        if len(stream) > seq_len
        else WholeSource(stream, seq_len)
        for name, stream in zip(recipe.eval.sets, streams.values(), strict=True)
    }


def _warn_of_training_files(recipe: Recipe) -> None:
    trained = {
        file.identity: key
        for key, source in sources_to_read(recipe.data).items()
        if key != VALIDATION and source != SOURCE
        for file in check_source(key, source)
    }
    for key, source in recipe.eval.keyed_sets().items():
        if shared := next((file for file in check_source(key, source) if file.identity in trained), None):
            log.warning(
                "%s scores training data: %s is also in %s.", key, shared.path, trained[shared.identity]
            )


def _is_task_file(task: str) -> bool:
    return Path(task).is_file() or "/" in task or suffix_of(task) in _FILE_SUFFIXES


def _check_task(key: str, task: str) -> None:
    if _is_task_file(task) and not Path(task).is_file():
        raise SettingError(
            key, f"{key} is {task!r}, but there is no such file (the working folder is {Path.cwd()})."
        )


def name_tasks(tasks: Sequence[str]) -> dict[str, str]:
    """Name a command's tasks: a file by its name up to the first dot, unless two would then be alike."""
    names: dict[str, str] = {}
    for task in dict.fromkeys(tasks):
        _check_task("--task", task)
        name = Path(task).name.partition(".")[0] if _is_task_file(task) else task
        names[task.replace("/", "_") if name in names else name] = task
    return names


def open_task(
    key: str, task: str, cache: str | None, tokenizer: Tokenizer | None, vocab: int, context: int
) -> Task:
    """Read a file, or a task of the harness. An input that is longer than `context` loses its start."""
    _check_task(key, task)
    if tokenizer is None:
        raise SettingError(key, f"{key} is text, so it needs a tokenizer, and this model has none.")
    if _is_task_file(task) and suffix_of(task) not in HARNESS_SUFFIXES:
        questions = read_questions(Path(task))
    else:
        questions = harness_questions(key, task, cache_folder(cache))
    pairs = [pair for question in questions for pair in question.pairs]
    numbers: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
    flat = []
    for pair, (before, choice) in zip(pairs, _encode(pairs, tokenizer), strict=True):
        if not 0 < len(choice) <= context:
            raise SettingError(
                key,
                f"{key} has a choice of {len(choice)} tokens, {pair[1]!r:.60}, but the model scores 1 to "
                f"{context}. Remove that question.",
            )
        if (highest := max(*before, *choice)) >= vocab:
            raise SettingError(
                key, f"{key} has the token {tokenizer.decode([highest])}, which the model has no row for."
            )
        inputs = tuple([*before, *choice][-context - 1 : -1])
        flat.append(numbers.setdefault((inputs, tuple(choice)), len(numbers)))
    targets: dict[tuple[int, ...], list[tuple[int, int, int]]] = {}
    for (inputs, ids), request in numbers.items():
        places = enumerate(ids, start=len(inputs) - len(ids))
        targets.setdefault(inputs, []).extend((place, token, request) for place, token in places)
    rows = [Row(np.array(inputs, np.int32), np.array(own, np.int32)) for inputs, own in targets.items()]
    in_order = iter(flat)
    requests = [[next(in_order) for _ in question.pairs] for question in questions]
    return Task(questions, requests, sorted(rows, key=lambda row: -len(row.tokens)))


def read_questions(path: Path) -> list[Question]:
    if kind_by_name(path.name) not in (Kind.JSON, Kind.TEXT, None):
        raise InputError(f"{path} is not JSON Lines. Convert it: a task's line is {_EXAMPLE}.")
    file, questions = File.of(path), []
    fields = Fields(Source(path="-", text_field="context"))
    for line, record in json_records(Span(file, 0, file.size_bytes), fields):
        question = record.problem if isinstance(record, BadRecord) else _question(record)
        if isinstance(question, str):
            raise InputError(f"{path}:{line}: {question}\nA task's line is {_EXAMPLE}.")
        questions.append(question)
    if not questions:
        raise InputError(f"{path} is empty. A task's line is {_EXAMPLE}.")
    return questions


def _question(record: Mapping[str, object]) -> Question | str:
    """Return the record's question, or what is wrong with it."""
    if missing := [name for name in ("context", "choices", "answer") if name not in record]:
        return f"there is no field {missing[0]!r}."
    context, choices, answer = record["context"], record["choices"], record["answer"]
    if not isinstance(context, str):
        return f"the context is {context!r:.60}, which is not text."
    if not (isinstance(choices, list) and choices and all(each and type(each) is str for each in choices)):
        return f"the choices are {choices!r:.60}, but must be a list of texts that are not empty."
    if not all(map(is_unicode, [context, *choices])):
        return "a text has half of an escaped character, such as \\ud83d."
    if isinstance(answer, bool) or not isinstance(answer, int | float) or answer not in range(len(choices)):
        return f"the answer is {answer!r:.60}, but must be a choice's number, from 0 to {len(choices) - 1}."
    return Question([(context, each) for each in choices], [len(each) for each in choices], [int(answer)])


def _encode(pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    """Return the ids of each context and choice. The spaces that end a context count towards the choice."""
    contexts = list(dict.fromkeys(context.rstrip() for context, _ in pairs))
    befores = dict(zip(contexts, tokenizer.encode_prompts(contexts), strict=True))
    wholes = tokenizer.encode_prompts([context + choice for context, choice in pairs])
    first_id = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    encoded = []
    for (context, choice), whole in zip(pairs, wholes, strict=True):
        before = befores[context.rstrip()]
        ids = whole[len(before) :] or tokenizer.encode([choice])[0].tolist()  # It may merge into one token.
        if not before:
            before, ids = [first_id], ids[1:] if ids[:1] == [first_id] else ids
        encoded.append((before, ids))
    return encoded
