"""Finding a CSV's header, and telling a quoted TSV from a plain one."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.core.errors import InputError
from launcher.data.readers.csv_records import is_quoted
from tests.data.sources import packed, write


@pytest.mark.parametrize(
    "content",
    [
        "id,type,content\n1,text,first\n2,page,second\n",
        ",type,content\n0,page,first\n1,text,second\n",
        "kind,content\n\ntext,first\n",
        "kind, content\ntext, first\n",
        "Exported on Monday\nkind;content\ntext;first\n",
        "id,content\n1,a|text|b\n",
        'id,content,more\n1,"first line\n\ntext\nlast line",x\n',
        "content\nfirst\ntext\nsecond\n",
    ],
)
def test_a_cell_that_says_text_is_not_the_header(read, content):
    with pytest.raises(InputError, match=r"a\.csv:[12]: there is no field 'text'.*content"):
        read(write("a.csv", content), skip_broken=True)


def test_a_first_row_that_says_text_is_not_the_header(read):
    with pytest.raises(InputError, match="a row, not a header"):
        read(write("a.csv", "1,text,first\n2,page,second\n"))


@pytest.mark.parametrize(
    "title", ["Title,\n,\n", "Exported on Monday, 3 May\n", "# a,b\n", "a,b,c\nd,e,f\n\n"]
)
def test_a_title_is_not_the_header(read, title):
    assert read(write("a.csv", f"{title}id,text\n1,first\n")) == packed("first")


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello," she said.'],
        ["none", '"It opens here', "goes on", 'and closes here"', "last"],
        ['"It never closes', "second"],
        ['"All of it"', "plain"],
        ['a 5" disk', '"All, of it"', '""'],
    ],
)
@pytest.mark.parametrize("form", ["{n}\t{text}\n", "{text}\t{n}\n", "{n}|{text}|x\n"])
def test_a_plain_tsv_keeps_its_quotes_and_its_rows(read, texts, form):
    rows = [form.format(n="id", text="text"), *(form.format(n=n, text=text) for n, text in enumerate(texts))]
    assert read(write("a.tsv", "".join(rows))) == packed(*texts)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("texts", [['"Hello," she said.'], ["plain", "two\nlines"], ["a\tb"], ['"All"']])
@pytest.mark.parametrize("index", [True, False])
def test_a_tsv_from_pandas_is_read_as_it_was_written(read, quoting, texts, index):
    import pandas as pd

    pd.DataFrame({"text": texts}).to_csv("a.tsv", sep="\t", quoting=quoting, index=index)
    assert read("a.tsv") == packed(*texts)


def test_excel_quotes_cells_with_commas(read):
    assert read(write("a.tsv", 'id\ttext\n1\t"a, b"\n2\tc\n')) == packed("a, b", "c")


def test_a_broken_row_of_a_plain_tsv_is_named_by_its_line(read):
    write("a.tsv", 'id\ttext\n1\tfirst\n2\t"A," she said\n3\ta\tb\n4\tlast\n')
    with pytest.raises(InputError, match=r"a\.tsv:4: the row has 3 cell"):
        read("a.tsv")
    assert read("a.tsv", skip_broken=True) == packed("first", '"A," she said', "last")


@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(st.lists(st.text('a," \n', max_size=6), min_size=1, max_size=4))
def test_what_a_csv_writer_quotes_counts_as_quoted(texts):
    file = io.StringIO()
    csv.writer(file, delimiter="\t", lineterminator="\n").writerows(enumerate(texts))
    assert is_quoted(file.getvalue().splitlines(keepends=True), "\t", 2)
