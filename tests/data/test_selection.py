"""Which of a folder's files a source takes: its split, without strays, and never a stand-in."""

import errno
import gzip
import json
import os
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from launcher.core.errors import InputError, SettingError, TransientError
from launcher.data.corpus import open_corpus
from launcher.data.readers.files import File
from launcher.data.readers.selection import SCORED_KEY, select_files
from launcher.data.sources import check_sources, describe_files
from launcher.data.tokenizer import load_tokenizer
from launcher.recipe.sections import Data, Source
from tests.data.sources import packed, write

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "a" * 64 + "\nsize 123456\n"
NOT_FOUND = "<!DOCTYPE html>\n<html><head><title>404 Not Found</title></head><body>nginx</body></html>\n"


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def folder(names):
    """Writes the files into d/. Each holds its own name."""
    for name in names.split():
        write(f"d/{name}", lines(name, name) if ".json" in name else f"This is {name}")


def taken(path="d", key="data.sources.web", **settings):
    files = select_files(key, Source(path=path, **settings)).files
    return " ".join(os.path.relpath(file.path, "d") for file in files)


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("train.bin", "val.bin", ""),
        ("fineweb_train_000001.bin fineweb_train_000002.bin", "fineweb_val_000000.bin", ""),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("TinyStories-train.txt", "TinyStories-valid.txt", ""),
        ("corpus.train", "corpus.dev", "corpus.test"),
        ("train_1.txt train_2.txt", "", "test.txt"),
        ("data/train-00000-of-00001-ab12.parquet", "", "data/test-00000-of-00001-cd34.parquet"),
        ("en/c4-train.00000-of-01024.json", "en/c4-validation.00000-of-00008.json", ""),
        ("train/00.jsonl train/01.jsonl", "val.jsonl", "test.jsonl"),
        ("train/pos/a.txt train/test.txt", "", "test/pos/a.txt"),
        ("train/chunk1/example_train_0.jsonl", "validation/chunk1/example_holdout_0.jsonl", ""),
        ("split=train/part-0.parquet", "", "split=test/part-0.parquet"),
        ("books/a.jsonl wiki/Train.jsonl", "wiki/Dev.jsonl", ""),
        ("test_corpus_train.jsonl", "test_corpus_val.jsonl", ""),
        ("trainset.jsonl", "devset.jsonl", "testset.jsonl"),
        ("TrainData/a.txt", "", "TestData/a.txt"),
    ],
)
def test_a_folder_or_a_glob_gives_one_split(train, validation, test):
    folder(f"{train} {validation} {test}")
    for path in ("d", "d/**"):
        assert taken(path) == train
        for split, names in (("validation", validation), ("test", test)):
            if names:
                assert taken(path, split=split) == names
            else:
                with pytest.raises(SettingError, match=f"has no split {split}, only .*train"):
                    taken(path, split=split)
        assert set(taken(path, split="all").split()) == set(f"{train} {validation} {test}".split())


@pytest.mark.parametrize(
    "names",
    [
        "a.txt dev.txt test.txt",
        "test_match.txt train_schedule.txt",
        "dev_notes.txt test_plan.txt train_times.txt zoo.txt",
        "evaluation.md test.md train.md training.md",
        "a.txt test/b.txt",
        "model.py test/data.txt test.py train/data.txt train.py",
        "contest.jsonl dev_blogs.jsonl latest.jsonl unit_test_code.jsonl",
        "extra.jsonl train.jsonl",
        "index.txt notes.txt todo.txt",
        "data-00000-of-00002.arrow data-00001-of-00002.arrow",
    ],
)
def test_ordinary_names_lose_no_file(names):
    folder(names)
    assert taken() == names


@pytest.mark.parametrize(
    "names",
    [
        "data.jsonl test.jsonl",
        "corpus.jsonl test_data.jsonl",
        "val_text_document.bin web_text_document.bin",
        "a.jsonl a_val.jsonl",
        "all.jsonl test.jsonl train.jsonl",
        "input.txt train.txt val.txt",
        "encode.py train.txt val.txt",
        "about.md test/a.txt train/a.txt",
    ],
)
def test_held_out_files_beside_files_of_no_split_are_refused(names):
    folder(names)
    with pytest.raises(SettingError, match=r"named like held-out data.*split to all"):
        taken()
    assert taken(split="all") == names


def test_a_path_that_names_held_out_files_takes_them():
    folder("val_0.jsonl val_1.jsonl train_0.jsonl only/test-00000-of-00001.jsonl")
    assert taken("d/val*") == taken("d/val*", split="validation") == "val_0.jsonl val_1.jsonl"
    assert taken("d/val_0.jsonl") == "val_0.jsonl"
    assert taken("d/only", key="data.validation") == "only/test-00000-of-00001.jsonl"
    with pytest.raises(SettingError, match="has the splits train, val"):
        taken("d/*.jsonl", key=SCORED_KEY)
    with pytest.raises(SettingError, match="has no split train, only test"):
        taken("d/only")


def test_a_dataset_dict_validates_on_its_own_test_split(read):
    from datasets import Dataset, DatasetDict

    texts = {"train": ["first", "second"], "test": ["held out"], "unsupervised": ["other"]}
    DatasetDict({name: Dataset.from_dict({"text": own}) for name, own in texts.items()}).save_to_disk("set")
    for split, own in texts.items():
        assert read("set", split=split) == packed(*own)
    data = Data(seq_len=8, sources={"a": "set"}, validation={"path": "set", "split": "test"})
    check_sources(data)
    corpus = open_corpus(data, load_tokenizer("bytes"), 257)
    assert corpus.tokens["a"] == len(packed("first", "second"))
    assert corpus.validation(8)[""][0].tolist() == packed("held out")
    with pytest.raises(SettingError, match=r"both hold.*data\.validation\.split"):
        check_sources(Data(sources={"a": "set"}, validation="set"))


def test_a_nanogpt_folder_gives_its_train_bin(read):
    folder("input.txt prepare.py meta.pkl readme.md")
    np.array([1, 2, 3], "<u2").tofile("d/train.bin")
    np.array([7, 8, 9], "<u2").tofile("d/val.bin")
    assert read("d", dtype="uint16") == [1, 2, 3]
    assert read("d", dtype="uint16", split="val") == [7, 8, 9]


def test_one_of_several_configs_must_be_chosen():
    folder(" ".join(f"{c}/{s}-00000-of-00001.parquet" for c in ("large", "small") for s in ("train", "test")))
    with pytest.raises(SettingError, match=r"several configs.*large, small.*web\.config"):
        taken()
    assert taken(config="small", split="test") == "small/test-00000-of-00001.parquet"
    assert taken("d/*") == "large/train-00000-of-00001.parquet small/train-00000-of-00001.parquet"
    with pytest.raises(SettingError, match=r"config is tiny, which d lacks. It has: large, small"):
        taken(config="tiny")


def test_a_dataset_card_names_configs_and_splits():
    folder("data/2024/a.jsonl data/2025/a.jsonl held/a.jsonl sample/a.jsonl")
    card = """---
configs:
- config_name: default
  data_files: [{split: train, path: "data/*/*"}, {split: test, path: [held/*]}]
- {config_name: sample, data_files: sample/*}
---
# About
"""
    write("d/README.md", card)
    assert taken() == "data/2024/a.jsonl data/2025/a.jsonl"
    assert taken(split="test") == "held/a.jsonl"
    assert taken(config="sample") == "sample/a.jsonl"


CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
---
"""


@pytest.mark.parametrize(
    "card",
    [
        CARD.replace("\n", "\r\n").encode("utf-8-sig"),
        CARD.encode("utf-16"),
        f"{CARD}Café".encode("latin-1"),
        CARD.rstrip(),
        CARD.replace("---", "--- "),
        CARD.replace("configs:", "pretty_name: --- Web ---\nconfigs:"),
    ],
)
def test_a_card_holds_its_test_split_out_however_it_was_saved(card):
    folder("a.jsonl b.jsonl")
    write("d/README.md", card)
    assert taken() == "a.jsonl"


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (CARD.replace("}]", "}"), "line 4"),
        (CARD.replace("config_name", "name"), "config_name"),
        (CARD.replace("path: b", "paths: b"), "path"),
    ],
)
def test_a_broken_card_is_refused(card, cause):
    folder("a.jsonl b.jsonl")
    write("d/README.md", card)
    with pytest.raises(SettingError, match=f"(?s)d/README.md.*{cause}"):
        taken()
    assert taken("d/*") == "a.jsonl b.jsonl"


def test_a_card_that_cannot_be_read_is_not_taken_for_none(monkeypatch):
    def fail(path, *arguments, real=Path.open, **options):
        if path.name == "README.md":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(path, *arguments, **options)

    folder("a.jsonl b.jsonl")
    write("d/README.md", CARD)
    monkeypatch.setattr(Path, "open", fail)
    with pytest.raises(TransientError, match=r"README\.md: Input/output error"):
        taken()


@pytest.mark.parametrize(
    "readme", ["---\nNotes: on: this\n---\n", "---\nconfigs:\n- en\n---\n", f"# How to write one\n{CARD}"]
)
def test_a_readme_that_names_no_files_is_no_card(readme):
    folder("a.jsonl b.jsonl")
    write("d/README.md", readme)
    assert taken() == "a.jsonl b.jsonl"


STRAYS = {
    **dict.fromkeys(
        ["a.jsonl.bak", "a.jsonl~", "a.jsonl.mine", "a_old.jsonl", "backup/a.jsonl"], lines("x", "y")
    ),
    **dict.fromkeys(["a.jsonl_backup", "a_backup_2024-05.jsonl", "backups/may/b.jsonl"], lines("x", "y")),
    **dict.fromkeys(["a copy.jsonl", "a.jsonl.part", "gone.jsonl.orig", "run.log"], lines("x", "y")),
    **dict.fromkeys(["download.sh", "loader.py", "fetch", "Makefile", "env.cfg"], "HF_TOKEN=secret"),
    **dict.fromkeys(["SHA256SUMS", "md5sums.txt", "a.jsonl.sha256", "expected.txt"], "f" * 64 + "  a.jsonl"),
    **dict.fromkeys(
        ["dataset_card.md", "NOTES.txt", "CITATION.cff", "LICENSE-DATA.txt", "HOWTO.md"], "Words."
    ),
    **dict.fromkeys(["metadata.json", "dataset_info.json", "anything.json"], '{"rows": 2}'),
    "stats.json": '{"text": "a summary"}',
    "manifest.csv": "file,rows\na.jsonl,2\n",
    "shards.txt": "https://example.org/a.jsonl\n",
    "logo.png": b"\x89PNG\0",
    "_SUCCESS": "",
    "a.jsonl.dvc": "outs:\n- md5: 1234\n",
    "a.jsonl.idx.npy": b"\x93NUMPY",
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_stray_beside_tables_is_left_out_and_named(name):
    write("d/a.jsonl", lines("one", "two"))
    write(f"d/{name}", STRAYS[name])
    assert taken() == taken("d/**") == "a.jsonl"
    assert re.search(
        rf"took 1 .*a\.jsonl\n.*left 1 \(.+\): {re.escape(name)}$", describe_files(Data(sources={"a": "d"}))
    )


@pytest.mark.parametrize("settings", [{}, {"format": "json"}, {"skip_broken": True}])
def test_all_strays_together_change_no_token(read, settings):
    for name, content in {"a.jsonl": lines("one", "two"), **STRAYS}.items():
        write(f"d/{name}", content)
    assert read("d", **settings) == packed("one", "two")


def test_many_markers_beside_tables_are_not_compared_with_each_other(monkeypatch):
    folder("a.jsonl")
    for number in range(100):
        write(f"d/{number}.done", "")
    compared, equals = [], File.__eq__
    monkeypatch.setattr(File, "__eq__", lambda *pair: compared.append(pair) or equals(*pair))
    assert taken() == "a.jsonl" and len(compared) < 100


def test_backups_and_scripts_beside_documents_are_left_out():
    folder("a.txt b.txt a.txt.bak b.txt~ download.sh prepare.py SHA256SUMS wget-log")
    write("d/metadata.csv", "file,author\na.txt,Anon\n")
    assert taken() == "a.txt b.txt"
    assert taken("d/*.sh") == "download.sh"


def test_a_folder_that_holds_only_its_download_script_is_refused():
    folder("README.md download.sh SHA256SUMS")
    with pytest.raises(SettingError, match=r"(?s)empty of data.*download\.sh"):
        taken()


def test_a_source_may_lie_in_a_folder_of_backups():
    folder("backup/a.jsonl backup/more/b.jsonl backup/bak/c.jsonl")
    assert taken("d/backup") == "backup/a.jsonl backup/more/b.jsonl"


def test_an_unknown_text_file_is_refused_beside_small_tables_too():
    write("d/a.jsonl", lines(*["one two"] * 40))
    assert taken() == "a.jsonl"
    write("d/secrets.txt", "password")
    with pytest.raises(SettingError, match=r"also secrets\.txt, which may not be data"):
        taken()


def test_what_may_be_data_is_never_dropped(read):
    write("d/a.jsonl", lines(*["x" * 1000] * 1100))
    write("d/poem.txt", "A short poem.")
    with pytest.raises(SettingError, match=r"also poem\.txt, which may not be data"):
        taken()
    write("d/novel.txt", "A long novel. " * 10_000)
    assert taken() == "a.jsonl novel.txt poem.txt"
    for number in range(30):
        write(f"d/page{number}.xml", "<p>words</p>" * 1000)
    with pytest.raises(SettingError, match=r"also page0\.xml.* 27 more"):
        taken()
    write("cut/xaa", lines("one", "two"))
    write("cut/xab", 'ree"}\n' + lines("four"))
    with pytest.raises(SettingError, match="also xab"):
        read("cut")
    write("e/a.jsonl", lines("one"))
    write("e/b.json", '{"body": "two"}\n{"body": "three"}\n')
    with pytest.raises(InputError, match=r"b\.json:1: there is no field"):
        read("e")


@pytest.mark.parametrize(
    "sides",
    [
        "a_train_indexmap_10ns_8sl_1s_doc_idx.npy a_train_indexmap_10ns_8sl_1s_shuffle_idx.npy",
        " ".join(f"c/{'a' * 32}-GPTDataset-train-{end}" for end in ("sample_index.npy", "description.txt")),
        "a.ds.index a.ds.metadata a.ds.loss",
        "meta.pkl index.json 0.index.json tokenizer.bin tokenize.py config.yaml a.csv origin.md",
    ],
    ids=range(4),
)
def test_side_files_are_not_tokens(sides):
    for name in ("a.bin", *sides.split()):
        write(f"d/{name}", b"\1\0" * 8)
    assert taken() == taken(dtype="uint16") == taken("d/*") == "a.bin"


@pytest.mark.parametrize("name", ["wiki_00", "a.txt", "a.jsonl.1", "xaa.gz", "a.jsonl.aa", "a.dat"])
def test_json_lines_are_recognised_under_any_name(read, name):
    content = lines("one", "two " * 200).encode()
    write(f"d/{name}", gzip.compress(content) if name.endswith(".gz") else content)
    write("d/fetch.py", "secret")
    assert read("d") == read(f"d/{name}") == packed("one", "two " * 200)
    assert read(f"d/{name}", format="text") == packed(content.decode())
    with pytest.raises(InputError, match="there is no field 'body'"):
        read("d", text_field="body")


def test_parquet_is_recognised_and_text_with_braces_is_not(read):
    pq.write_table(pa.table({"text": ["one"]}), "000000_0")
    assert read("000000_0") == packed("one")
    for text in ('{"a": 1} is an object.\n', '{"a": 1}\nis one too.', "{\\rtf1 words}", "[1] A footnote"):
        assert read(write("a.txt", text)) == packed(text)


def test_one_file_of_records_among_many_documents_is_not_read_as_text(read):
    for number in range(200):
        write(f"d/{number:03}.txt", lines("a", "b") if number == 1 else "words")
    with pytest.raises(InputError, match=r"001\.txt holds json records"):
        read("d")


def test_numbered_pieces_are_data_unless_they_repeat_the_whole(read):
    write("d/a.jsonl", lines("one"))
    write("d/a.jsonl.1", lines("two"))
    Path("d/latest.jsonl").symlink_to("a.jsonl")
    assert read("d") == packed("one", "two")
    write("d/a (1).jsonl", lines("one"))
    with pytest.raises(SettingError, match="would come twice"):
        read("d")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((name, LFS, "Git LFS pointer") for name in ("b.jsonl", "b.json", "b.txt", "b.parquet", "b")),
        ("b.jsonl", "/annex/objects/SHA256E-s5--abc.jsonl\n", "git-annex pointer"),
        ("b.jsonl.dvc", "outs:\n- md5: 1234\n", "DVC pointer"),
        ("b.jsonl.part", '{"text": "cu', "has not finished"),
        ("b.jsonl", "<html><body>Sorry</body></html>", "HTML page"),
        ("b.txt", NOT_FOUND, "HTML error page"),
        ("b.txt", "Entry not found", "server's error"),
        ("b.jsonl", '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "server's error"),
        ("b.parquet", "", "is empty"),
    ],
    ids=lambda value: value[:14],
)
def test_a_stand_in_is_refused_even_where_broken_lines_are_skipped(read, name, content, message):
    write("d/a.jsonl", lines("one"))
    write(f"d/{name}", content)
    with pytest.raises(InputError, match=f"d/{name} .*{message}"):
        read("d", skip_broken=True)


def test_stand_ins_are_found_among_tokens_and_among_smaller_documents(read):
    with pytest.raises(InputError, match="Git LFS pointer"):
        read(write("train.bin", LFS), dtype="uint8")
    for number in range(100):
        write(f"d/{number}.txt", "a")
    write("d/crawled.html", NOT_FOUND)
    assert len(read("d")) == 200 + len(packed(NOT_FOUND))
    write("d/z.txt", LFS)
    with pytest.raises(InputError, match=r"z\.txt is a Git LFS pointer"):
        read("d")
    Path("link.jsonl").symlink_to(".git/annex/objects/ab/cd/SHA256E-s5--abc")
    with pytest.raises(InputError, match="git annex get"):
        read("link.jsonl")


def test_a_long_list_of_files_is_described_in_brief():
    folder(" ".join(f"{number:03}.jsonl" for number in range(300)))
    described = describe_files(Data(sources={"a": "d"}))
    assert re.fullmatch(r"data\.sources\.a: took 300 file.*: 000\.jsonl, .{,90}\.\.\., 299\.jsonl", described)
