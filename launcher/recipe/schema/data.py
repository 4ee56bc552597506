"""The keys that describe the data."""

import string
from collections.abc import Mapping
from typing import Annotated, Literal

from launcher.recipe import values
from launcher.recipe.schema.fields import (
    FRACTION,
    Flag,
    OptionalCount,
    OptionalNonNegative,
    OptionalText,
    Revision,
    Section,
    Size,
    Text,
)
from launcher.recipe.values import NULL, Kind, choice, real, whole


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of fixed text, with the field that follows it."""
    parts = []
    for fixed, field, spec, conversion in string.Formatter().parse(template):
        if field == "" or spec or conversion:
            raise ValueError("braces hold something else than a field's name")
        parts.append((fixed, field))
    return parts


def _parse_template(value: object) -> str:
    if not isinstance(value, str):
        raise values.MismatchError("Put it in double quotes.")
    if "\\n" in value and "\n" not in value:
        raise values.MismatchError("YAML reads \\n as a line break only in double quotes.")
    try:
        fields = [field for _, field in template_parts(value) if field]
    except ValueError:
        raise values.MismatchError("For a brace that is only text, write {{ or }}.") from None
    if not fields:
        raise values.MismatchError
    return str(value)


_TEMPLATE = NULL | Kind("text with fields in braces, such as {question}", _parse_template)
_FORMAT = choice("auto", "text", "json", "csv", "parquet", "arrow", aliases={"jsonl": "json", "tsv": "csv"})
_DTYPE = choice("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64") | NULL


class Source(Section):
    path: Text
    """File, folder, glob, hub dataset, token file or `builtin:python`."""
    weight: OptionalNonNegative = None
    """Relative share of the samples. Give all sources one, or none: then shares follow their sizes."""
    text_field: Text = "text"
    """The column or JSON key that holds the text, or a table's column of token ids."""
    template: Annotated[str | None, _TEMPLATE] = None
    """Joins several fields into a document, in place of `text_field`: `"Q: {question}\\nA: {answer}"`."""
    prompt_loss: Flag = True
    """False: no loss on what comes before the template's last field."""
    special_tokens: Flag = False
    """True: a special token that a document spells becomes that token. One in a template always does."""
    format: Annotated[Literal["auto", "text", "json", "csv", "parquet", "arrow"], _FORMAT] = "auto"
    """How to read local files. `auto` goes by each file's name, or else by its content."""
    dtype: Annotated[str | None, _DTYPE] = None
    """The type of the ids in raw token arrays, such as `uint16`."""
    skip_broken: Flag = False
    """Leave out lines, rows and text files that cannot be read, instead of stopping at the first."""
    max_document_chars: OptionalCount = None
    """A longer document counts as broken. Null: 50M in a line or row, and no limit in a text file."""
    config: OptionalText = None
    """A configuration of a hub dataset, or of a folder that holds several."""
    split: Text = "train"
    """The split of a hub dataset, a folder or a glob. `all` takes every local split."""
    revision: OptionalText = None
    """A hub dataset's branch, tag or commit."""
    max_tokens: OptionalCount = None
    """Use only this many tokens from the start of the source."""
    cached_tokens: OptionalText = None
    """Set for you in a run that an earlier release began: the fingerprint of its tokens in the cache."""


def _parse_source(value: object) -> object:
    if isinstance(value, Source):
        return value
    return Source.model_validate(value if isinstance(value, Mapping) else {"path": values.TEXT.parse(value)})


def _parse_validation_source(value: object) -> object:
    if values.looks_numeric(value):
        raise values.MismatchError
    if isinstance(value, values.Unquoted) and value.lower() in ("true", "yes", "on"):
        raise values.MismatchError("Say how much to hold out, such as 0.001.")
    return _parse_source(value)


_SOURCE = Kind("a path, or a mapping with a path", _parse_source)
_VALIDATION = FRACTION | values.off_means(0.0, "null") | Kind("a source", _parse_validation_source)


_WEIGHTS = Annotated[dict[Text, Annotated[float, real(at_least=0)]], values.MAPPING]
_MOMENT = whole(0) | Kind("a share of the run below 100%", FRACTION.parse)


class Stage(Section):
    after: Annotated[int | float, _MOMENT]
    """When the stage begins: after so many tokens, or such a share of the run. It lasts until the next."""
    weights: _WEIGHTS
    """Relative shares by source name. A source that is left out gets none."""


_YIELDS_TO = values.sequence(choice("init_from", "token_files"), "a list of init_from and token_files")


class Data(Section):
    tokenizer: OptionalText = None
    """`bytes`, a hub id, a folder or a `tokenizer.json`. Null: that of `init_from`. Token files need none."""
    tokenizer_revision: Revision = None
    """A hub `tokenizer`'s branch, tag or commit. Null: that of a model or teacher with the same id."""
    tokenizer_yields_to: Annotated[tuple[str, ...], _YIELDS_TO] = ()
    """What `tokenizer` gives way to. It is set for you when a later file or `--set` names either."""
    replace_tokenizer: Flag = False
    """True: train the weights of `init_from` with a `tokenizer` whose ids mean something else."""
    bos: Annotated[bool | Literal["auto"], values.FLAG | choice("auto")] = "auto"
    """Start each document with a start token. `auto`: with what the tokenizer puts before a text."""
    seq_len: Size = 2048
    """Tokens in a sequence."""
    sources: Annotated[dict[Text, Annotated[Source, _SOURCE]], values.MAPPING]
    """The training data, by names that you choose. Each is a path, or a mapping of the keys below."""
    stages: Annotated[tuple[Stage, ...], values.sequence(values.MAPPING, "a list of mappings")] = ()
    """Weights that replace the sources' own later in the run. Each stage has the next two keys."""
    validation: Annotated[float | Source, _VALIDATION] = 0.001
    """The share of each source that is held out, 0 for none; or a source of its own."""
    mask_documents: Flag = False
    """Stop attention from crossing document boundaries."""
    eos_id: Annotated[int | None, whole(0, suffixes=False) | NULL] = None
    """The id that ends pre-tokenised documents, and is added where they lack it. Null: the tokenizer's."""
    cache: OptionalText = None
    """Folder for tokenised data. Null: the user's cache folder."""
    prepare_limit_bytes: Annotated[int | None, whole(0) | NULL] = 2_000_000_000
    """The most text that a run tokenises while it holds GPUs. Null: no limit."""

    def uses(self, source: str) -> bool:
        """Whether a source has a share at any time."""
        return self.sources[source].weight != 0 or any(stage.weights.get(source) for stage in self.stages)
