"""The sections of a recipe: every key with its type, default and description."""

import re
import string
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from launcher.recipe import values
from launcher.recipe.values import NULL, Kind, choice, real, whole

Flag = Annotated[bool, values.FLAG]
Text = Annotated[str, values.TEXT]
Count = Annotated[int, whole(1)]
Positive = Annotated[float, real(above=0)]
OptionalFlag = Annotated[bool | None, values.FLAG | NULL]
OptionalText = Annotated[str | None, values.TEXT_OR_NULL]
OptionalCount = Annotated[int | None, whole(1) | NULL]
OptionalPositive = Annotated[float | None, real(above=0) | NULL]
OptionalNonNegative = Annotated[float | None, real(at_least=0) | NULL]
Interval = Annotated[int | Literal["epoch"] | None, whole(1) | choice("epoch") | NULL]

SIZE = whole(1, 2**24, suffixes=False)
Size = Annotated[int, SIZE]
OptionalSize = Annotated[int | None, SIZE | NULL]
FRACTION = real(at_least=0, below=1)
SHARE = real(at_least=0, at_most=1)
_TORCH_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_PRECISION = choice("fp32", "bf16", "fp16", "fp8", aliases=_TORCH_NAMES)
_TEACHER_PRECISION = choice("fp32", "bf16", "fp16", aliases=_TORCH_NAMES)
_ATTENTION = choice("auto", "flash", "flash3", "cudnn", "efficient")
_RECOMPUTE = choice(
    "none", "elementwise", "selective", "full", "auto", aliases=dict.fromkeys(("true", "yes", "on"), "full")
)


def _parse_revision(value: object) -> object:
    revision = values.TEXT.parse(value)
    # The part of Git's rules that matters here: the hub's cache uses a revision as a file path.
    if re.search(r"\s|\.\.|^/|/$", str(revision)):
        raise values.MismatchError
    return revision


Revision = Annotated[
    str | None,
    Kind(
        "a branch, tag or commit, or null",
        lambda each: None if values.is_null(each) else _parse_revision(each),
    ),
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


def _parse_import(value: object) -> object:
    text = values.TEXT.parse(value)
    source, _, name = str(text).rpartition(":")
    if not source or not name.isidentifier():
        raise values.MismatchError
    return text


_FACTORY = Kind("module:function or file.py:function", _parse_import)
_LAYERS = values.sequence(whole(0, 4095, suffixes=False), "a list of block numbers")
_CALLBACKS = values.sequence(_FACTORY, "a list of module:name or file.py:name")


class RopeScaling(Section):
    type: Annotated[Literal["linear", "llama3", "yarn"], choice("linear", "llama3", "yarn")]
    """The RoPE scaling method."""
    factor: Annotated[float, real(at_least=1)]
    """The factor by which the context is extended."""
    original_seq_len: OptionalSize = None
    """The context length before scaling. llama3 and yarn need it."""
    low_freq_factor: Positive = 1.0
    """llama3: frequencies with fewer rotations than this in the original context are fully scaled."""
    high_freq_factor: Positive = 4.0
    """llama3: frequencies with more rotations than this are not scaled."""
    beta_fast: Positive = 32.0
    """yarn: frequencies with more rotations than this are not scaled."""
    beta_slow: Positive = 1.0
    """yarn: frequencies with fewer rotations than this are fully scaled."""
    attention_factor: OptionalPositive = None
    """yarn: scales the sines and cosines. Null: 0.1 ln(factor) + 1."""


_BLOCK_COUNT = whole(0, 4096, suffixes=False) | NULL


class Moe(Section):
    """Keys are None unless given, so that they can overlay those of `init_from`."""

    experts: Annotated[int | None, whole(2, 4096, suffixes=False) | NULL] = None
    """Experts in a block. Needed unless `init_from` is given, like `active` and `ffn`."""
    active: OptionalSize = None
    """Experts that each token goes to."""
    ffn: OptionalSize = None
    """Inner width of one expert."""
    dense_layers: Annotated[int | None, _BLOCK_COUNT] = None
    """How many of the first blocks keep a dense layer of `model.ffn`. Null: 0."""
    shared: Annotated[int | None, _BLOCK_COUNT] = None
    """sigmoid: further experts that every token goes to. Null: 0."""
    router: Annotated[Literal["softmax", "sigmoid"] | None, choice("softmax", "sigmoid") | NULL] = None
    """How experts are scored. `sigmoid` is also balanced by a bias. Null: `softmax`."""
    renormalize: OptionalFlag = None
    """Scale the weights of a token's experts to sum to 1. Null: true."""
    balance_loss: Annotated[float | None, real(at_least=0) | values.NULL_ONLY] = None
    """Weight of each block's balance loss, for each sequence. Null: 0.01, or 1e-4 for sigmoid."""
    bias_rate: Annotated[float | None, real(at_least=0) | values.NULL_ONLY] = None
    """sigmoid: how far an expert's bias moves in a step. Null: 1e-3."""


class Model(Section):
    """The architecture. Shape keys are None unless given, so that they can overlay that of `init_from`."""

    layers: Annotated[int | None, whole(1, 4096, suffixes=False) | NULL] = None
    """Transformer blocks. Needed unless `init_from` is given, like `hidden`, `heads` and `ffn`."""
    hidden: OptionalSize = None
    """Width of the residual stream."""
    heads: OptionalSize = None
    """Query heads."""
    kv_heads: OptionalSize = None
    """Key and value heads; divides `heads`. Null: `heads`."""
    head_dim: OptionalSize = None
    """Width of a head; even. Null: `hidden / heads`."""
    ffn: OptionalSize = None
    """Inner width of the SwiGLU feed-forward layer."""
    moe: Annotated[Moe | None, values.MAPPING | NULL] = None
    """A mixture of experts in place of that layer."""
    vocab: OptionalSize = None
    """Rows of the embedding; may exceed the tokenizer's ids. Null: the tokenizer's."""
    tie_embeddings: OptionalFlag = None
    """Whether the output head shares the embedding's weight. Null: false."""
    rope_theta: Annotated[float | None, real(above=1, suffixes=True) | NULL] = None
    """RoPE's base. Null: 10,000."""
    rope_scaling: Annotated[RopeScaling | None, values.MAPPING | NULL] = None
    """RoPE scaling, for a longer context."""
    norm_eps: OptionalPositive = None
    """RMSNorm's epsilon. Null: 1e-5."""
    qk_norm: OptionalFlag = None
    """RMSNorm on each head's queries and keys, as in Qwen3. Null: false."""
    qkv_bias: OptionalFlag = None
    """Biases on the query, key and value projections, as in Qwen2. Null: false."""
    sliding_window: OptionalSize = None
    """How many tokens each token attends to, itself included. Null: as in `init_from`, or all before it."""
    full_attention_every: OptionalSize = None
    """Every Nth block has no window: with 4, blocks 3, 7, 11 and so on. 1 turns the window off."""
    full_attention_layers: Annotated[tuple[int, ...] | None, _LAYERS | NULL] = None
    """The blocks without a window, counted from 0, for patterns that `full_attention_every` cannot give."""
    mup_base_hidden: OptionalSize = None
    """Turns on muP: the `hidden` at which `optimizer.lr`, `weight_decay` and `init_std` were tuned."""
    dropout: Annotated[float, FRACTION] = 0.0
    """Dropout on the attention weights."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""
    init_from: OptionalText = None
    """Hub id, Hugging Face folder or run that supplies the weights, and the shape keys left null."""
    hf: OptionalText = None
    """Hub id, folder or config of a transformers model to train instead. `init_from` adds its weights."""
    revision: Revision = None
    """The branch, tag or commit of the hub id in `init_from` or `hf`."""
    factory: Annotated[str | None, _FACTORY | NULL] = None
    """A function that builds your own model, to train instead of the built-in decoder."""
    options: Annotated[dict[str, JsonValue], values.OPTIONS] = {}
    """For `hf`, changes to its config. For `factory`, keyword arguments."""

    @property
    def is_external(self) -> bool:
        return bool(self.hf or self.factory)


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Split a template into pairs of fixed text and the name of the field that follows it."""
    parts = []
    for fixed, field, spec, conversion in string.Formatter().parse(template):
        if field == "" or spec or conversion:
            raise ValueError("braces hold something other than a field's name")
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


def _parse_place(value: object) -> object:
    """Parse a path or a bucket's URL. A slash at its end stays, since it makes a glob match folders."""
    place = str(values.TEXT.parse(value))
    if re.match(r"(?!hf:)\w+://", place):
        values.BUCKET_URL.parse(place)
    return place


_PLACE = Kind("a path or a bucket's URL", _parse_place)


class Source(Section):
    path: Annotated[str, _PLACE]
    """File, folder, glob, hub dataset, token file or `builtin:python`. Also s3://, gs:// and az://."""
    weight: OptionalNonNegative = None
    """Relative share of the samples. Give all sources one, or none: then shares follow their sizes."""
    text_field: Text = "text"
    """The column or JSON key that holds the text, or a table's column of token ids."""
    template: Annotated[str | None, _TEMPLATE] = None
    """Joins several fields into a document, in place of `text_field`: `"Q: {question}\\nA: {answer}"`."""
    prompt_loss: Flag = True
    """False: no loss on the prompt, which is everything before the template's last field."""
    special_tokens: Flag = False
    """True: a special token's text in a document becomes that token. In a template it always does."""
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
    """Filled in when an earlier release began the run: the fingerprint of its tokens in the cache."""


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
_STAGE_START = whole(0) | Kind("a share of the run below 100%", FRACTION.parse)


class Stage(Section):
    after: Annotated[int | float, _STAGE_START]
    """The stage's start, in tokens or as a share of the run. It lasts until the next stage."""
    weights: _WEIGHTS
    """Relative shares by source name. A source that is left out gets none."""


_PLACE_OR_NULL = Kind(
    f"{_PLACE.expects}, or null", lambda value: values.TEXT_OR_NULL.parse(value) and _parse_place(value)
)
_YIELDS_TO = values.sequence(choice("init_from", "token_files"), "a list of init_from and token_files")


class Data(Section):
    tokenizer: OptionalText = None
    """`bytes`, a hub id, a folder or a `tokenizer.json`. Null: that of `init_from`. Token files need none."""
    tokenizer_revision: Revision = None
    """A hub `tokenizer`'s branch, tag or commit. Null: that of a model or teacher with the same id."""
    tokenizer_yields_to: Annotated[tuple[str, ...], _YIELDS_TO] = ()
    """What overrides an inherited `tokenizer`. Filled in when a later file or `--set` names either."""
    replace_tokenizer: Flag = False
    """True: allow a `tokenizer` whose ids differ from those that `init_from` was trained with."""
    bos: Annotated[bool | Literal["auto"], values.FLAG | choice("auto")] = "auto"
    """Start each document with a start token. `auto`: with what the tokenizer puts before a text."""
    seq_len: Size = 2048
    """Tokens in a sequence."""
    sources: Annotated[dict[Text, Annotated[Source, _SOURCE]], values.MAPPING]
    """The training data, by names that you choose. Each is a path, or a mapping of the keys below."""
    stages: Annotated[tuple[Stage, ...], values.sequence(values.MAPPING, "a list of mappings")] = ()
    """Weights that replace the sources' own later in the run. Each stage has `after` and `weights`."""
    validation: Annotated[float | Source, _VALIDATION] = 0.001
    """The share of each source that is held out, 0 for none; or a source of its own."""
    mask_documents: Flag = False
    """Stop attention from crossing document boundaries."""
    eos_id: Annotated[int | None, whole(0, suffixes=False) | NULL] = None
    """The id that ends pre-tokenised documents, and is added where they lack it. Null: the tokenizer's."""
    cache: Annotated[str | None, _PLACE_OR_NULL] = None
    """Folder or bucket's URL for tokenised data. Null: the user's cache folder."""
    prepare_limit_bytes: Annotated[int | None, whole(0) | NULL] = 2_000_000_000
    """The most text that a run tokenises while it holds GPUs. Null: no limit."""

    def keyed_sources(self) -> dict[str, Source]:
        """Return every source by its dotted key, the validation source included."""
        sources = {f"data.sources.{name}": source for name, source in self.sources.items()}
        if isinstance(self.validation, Source):
            sources["data.validation"] = self.validation
        return sources

    def uses(self, source: str) -> bool:
        """Whether a source is sampled from in any stage of the run."""
        return self.sources[source].weight != 0 or any(stage.weights.get(source) for stage in self.stages)


class BatchRamp(Section):
    start: Size
    """Sequences in the first update."""
    increment: OptionalSize = None
    """Sequences added at each increase. Null: `start`."""
    tokens: Count
    """Tokens until the batch reaches `global_batch`. Each smaller size lasts an equal share of them."""


class Train(Section):
    tokens: OptionalCount = None
    """The run's length in tokens. Give exactly one of `tokens`, `steps`, `epochs` and `branch_tokens`."""
    steps: OptionalCount = None
    """The run's length in updates."""
    epochs: OptionalPositive = None
    """The run's length in passes over the data."""
    global_batch: Size = 256
    """Sequences in an update, over all ranks."""
    batch_ramp: Annotated[BatchRamp | None, values.MAPPING | values.NULL] = None
    """Begin with a smaller batch, and raise it to `global_batch`."""
    micro_batch: Annotated[int | Literal["auto"], SIZE | choice("auto")] = "auto"
    """Sequences in one forward pass on one rank. Accumulation makes up the rest."""
    precision: Annotated[Literal["fp32", "bf16", "fp16", "fp8"], _PRECISION] = "bf16"
    """Type of the working weights and activations. Master weights are always fp32."""
    activation_checkpointing: Annotated[
        Literal["none", "elementwise", "selective", "full", "auto"] | float, _RECOMPUTE | SHARE
    ] = "none"
    """What the backward pass recomputes. A number is the share of blocks recomputed in full."""
    compile: Flag = True
    """Compile each block."""
    device: Annotated[Literal["auto", "cuda", "cpu"], choice("auto", "cuda", "cpu")] = "auto"
    """`auto` takes GPUs if there are any, and fails if the job has some that torch cannot use."""
    deterministic: Flag = False
    """Bit-identical reruns on a GPU, at some cost. A CPU always gives them."""
    loss: Annotated[Literal["fused", "plain"], choice("fused", "plain")] = "fused"
    """`fused` never materialises the full logits; `plain` does."""
    z_loss: Annotated[float, real(at_least=0)] = 0.0
    """Adds this times the mean of logsumexp(logits)² to what is minimised. 1e-4 is usual."""
    kernels: Annotated[Literal["torch", "triton"], choice("torch", "triton")] = "torch"
    """`triton`: our own kernels for the fused loss, and without `compile` for norms, RoPE and SwiGLU."""
    attention: Annotated[Literal["auto", "flash", "flash3", "cudnn", "efficient"], _ATTENTION] = "auto"
    """The attention kernel on a GPU. `auto` times and checks them at the start, unless `deterministic`."""
    branch_from: OptionalText = None
    """A checkpoint or run to continue in a new `output`, with its optimizer state and position."""
    branch_tokens: OptionalCount = None
    """The tokens to train after `branch_from`. The schedule and `data.stages` then count from the branch."""
    callbacks: Annotated[tuple[str, ...], _CALLBACKS] = ()
    """Your own functions or classes, which every rank calls as it trains."""


_BETAS = values.sequence(FRACTION, "a list of two numbers of at least 0 and below 1", length=2)


class ParameterGroup(Section):
    match: Text
    """A glob over the names of a checkpoint's tensors, such as `layers.*.mlp.*`."""
    lr_scale: Annotated[float, real(at_least=0)] = 1.0
    """Multiplies their learning rate. 0 freezes them."""
    weight_decay: OptionalNonNegative = None
    """Their weight decay, also for norms and biases. Null: as without this group."""


class Optimizer(Section):
    name: Annotated[Literal["adamw", "muon", "adam", "sgd"], choice("adamw", "muon", "adam", "sgd")] = "adamw"
    """The update rule. `muon` takes the blocks' projections, and leaves the rest to AdamW."""
    lr: Positive = 3e-4
    """Peak learning rate."""
    betas: Annotated[tuple[float, float], _BETAS] = (0.9, 0.95)
    """All but sgd: decay rates of Adam's two moments."""
    eps: Positive = 1e-8
    """All but sgd: added to Adam's denominator."""
    momentum: Annotated[float | None, FRACTION | values.NULL_ONLY] = None
    """muon and sgd: momentum. Null: 0.95 for muon, and 0 for sgd."""
    weight_decay: Annotated[float, real(at_least=0)] = 0.1
    """Applies to parameters of two or more dimensions."""
    clip: OptionalNonNegative = 1.0
    """Largest global gradient norm. Null or 0: no clipping."""
    groups: Annotated[tuple[ParameterGroup, ...], values.sequence(values.MAPPING, "a list of mappings")] = ()
    """Other rates and weight decays for some tensors. The first group that matches counts."""

    @property
    def used_momentum(self) -> float:
        default = 0.95 if self.name == "muon" else 0.0
        return default if self.momentum is None else self.momentum

    @property
    def state_kinds(self) -> tuple[str, ...]:
        """The names of the optimizer's state tensors, as in torch. Under muon no parameter has them all."""
        match self.name:
            case "adamw" | "adam":
                return ("exp_avg", "exp_avg_sq")
            case "muon":
                return ("exp_avg", "exp_avg_sq", "momentum_buffer")
            case "sgd":
                return ("momentum_buffer",) if self.momentum else ()


class Schedule(Section):
    name: Annotated[
        Literal["cosine", "linear", "wsd", "one_cycle", "constant"],
        choice("cosine", "linear", "wsd", "one_cycle", "constant", aliases={"onecycle": "one_cycle"}),
    ] = "cosine"
    """The learning rate schedule. `wsd` is warm-up, stable, decay."""
    warmup_steps: Annotated[int | None, whole(0) | values.NULL_ONLY] = None
    """In full batches. Null: 1% of the run, up to 2,000; one_cycle: half its cycle; `branch_tokens`: 0."""
    min_lr: Annotated[float | None, real(at_least=0) | values.NULL_ONLY] = None
    """The rate at the end, unless it is `constant`. Null: a tenth of `optimizer.lr`."""
    decay_share: Annotated[float, real(above=0, at_most=1)] = 0.1
    """wsd and one_cycle: the share of the run spent in the last decay."""
    decay_shape: Annotated[Literal["linear", "sqrt", "cosine"], choice("linear", "sqrt", "cosine")] = "linear"
    """wsd: the shape of the decay. `sqrt` is 1 - √t, which falls fastest at its start."""


class Parallel(Section):
    engine: Annotated[
        Literal["deepspeed", "fsdp"], choice("deepspeed", "fsdp", aliases={"fsdp2": "fsdp"})
    ] = "deepspeed"
    """The library that shards the model. The loss curve does not depend on it."""
    zero_stage: Annotated[Literal[0, 1, 2, 3, "auto"], choice(0, 1, 2, 3, "auto")] = 3
    """0 replicates; 1 shards the optimizer, 2 also the gradients, 3 also the weights."""
    keep_gathered: Annotated[bool | Literal["auto"], values.FLAG | choice("auto")] = False
    """Stage 3: gather the weights once a step, and hold them whole until its last backward pass."""
    shard_size: OptionalSize = None
    """fsdp: shard within groups of this many ranks, and replicate across the groups."""
    offload: Annotated[
        Literal["none", "optimizer", "all", "nvme"], choice("none", "optimizer", "all", "nvme")
    ] = "none"
    """Offload the optimizer, or the weights too, to host memory. `nvme` (deepspeed): optimizer on disk."""
    nvme_path: OptionalText = None
    """Folder on a fast local disk, for `offload: nvme`."""
    tensor: Size = 1
    """fsdp: the tensor-parallel degree, or ranks that split each matrix."""
    context: Size = 1
    """fsdp: the context-parallel degree, or ranks that split each sequence."""
    expert: Size = 1
    """fsdp: the expert-parallel degree, or ranks that split each block's experts."""
    pipeline: Size = 1
    """fsdp: the pipeline-parallel degree, or groups of ranks that split the blocks."""
    pipeline_chunks: Size = 1
    """Pipeline stages on each rank. Above 1 they interleave, which shrinks the bubble and adds messages."""


class Distill(Section):
    teacher: Text
    """Hub id, Hugging Face folder or run of the teacher."""
    revision: Revision = None
    """A hub teacher's branch, tag or commit."""
    alpha: Annotated[float, SHARE] = 0.5
    """Weight of the teacher's term; cross-entropy gets the rest."""
    temperature: Positive = 1.0
    """Softens both distributions in the teacher's term."""
    precision: Annotated[Literal["fp32", "bf16", "fp16"] | None, _TEACHER_PRECISION | values.NULL] = None
    """The teacher's precision. Null: `train.precision`."""
    bos: Flag = True
    """Put the teacher's own start token before each sample, if its tokenizer adds one."""
    shard: Annotated[bool | Literal["auto"], values.FLAG | choice("auto")] = "auto"
    """Shard the teacher's weights over the ranks. `auto`: if they take more than 4 GiB."""

    def teacher_precision(self, student_precision: str) -> str:
        return self.precision or ("bf16" if student_precision == "fp8" else student_precision)

    def shards_teacher(self, parameters: int, student_precision: str) -> bool:
        width = 4 if self.teacher_precision(student_precision) == "fp32" else 2
        return parameters * width > 4 << 30 if self.shard == "auto" else self.shard


class Checkpoint(Section):
    every: Interval = 1000
    """Steps between checkpoints."""
    every_minutes: OptionalPositive = 30.0
    """Also save when this long has passed since the last checkpoint."""
    keep_last: Count = 3
    """How many of the newest checkpoints are kept."""
    keep_every: OptionalCount = None
    """Also save and keep each step that is a multiple of this."""
    keep_best: Flag = True
    """Also save and keep the step with the lowest validation loss."""
    remote: Annotated[str | None, values.BUCKET_URL | values.NULL] = None
    """A place in a bucket, such as s3://bucket/runs/7b, that gets a copy of the run and can resume it."""


class Eval(Section):
    every: Interval = 500
    """Steps between evaluations."""
    tokens: Count = 20_000_000
    """At most this many validation tokens, the same ones each time."""
    sets: Annotated[dict[Text, Annotated[Source, _SOURCE]], values.MAPPING] = {}
    """Further validation data, by names that you choose. Each is written like a source."""
    tasks: Annotated[dict[Text, Text], values.MAPPING] = {}
    """Multiple-choice tasks, by names that you choose: a file, or a task of lm-evaluation-harness."""
    patience: OptionalCount = None
    """Stop after this many evaluations without a better loss, if no stage or decay is to come."""
    samples: Annotated[int, whole(0, 64)] = 2
    """Texts to generate at each evaluation, prompted with the starts of validation samples."""
    prompts: Annotated[tuple[str, ...], values.sequence(values.TEXT, "a list of text")] = ()
    """Your own prompts to use instead. `samples: 0` still turns generation off."""
    sample_tokens: Annotated[int, whole(1, 4096)] = 32
    """Tokens in each generated text. Every token costs a forward pass."""

    def keyed_sets(self) -> dict[str, Source]:
        return {f"eval.sets.{name}": source for name, source in self.sets.items()}


class Wandb(Section):
    project: Text
    """The project that holds the run."""
    entity: OptionalText = None
    """The team or user. Null: the account's default."""
    name: OptionalText = None
    """The run's name. Null: its folder's."""
    offline: Flag = False
    """Log only into the run's folder, for `wandb sync` to upload later."""


class Log(Section):
    every: Count = 10
    """Steps between progress lines, and points in TensorBoard and W&B. metrics.jsonl has every step."""
    tensorboard: Flag = True
    """Write TensorBoard events into the run's folder."""
    wandb: Annotated[Wandb | None, values.MAPPING | NULL] = None
    """Send metrics to Weights & Biases."""
    norms_every: OptionalCount = None
    """Steps between records of each block's gradient and weight norms, and of the largest logit."""
    system_every_s: OptionalPositive = 60.0
    """Seconds between readings of each node's CPU, RAM and GPUs. The first few come sooner."""
    report: Flag = True
    """Write `report.html` and the curves whenever training stops. `pretrain report` does so at any time."""
    track_memory: Flag = False
    """Measure peak tensor memory on a CPU too, which slows the run."""
    profile_steps: Annotated[tuple[int, ...], values.sequence(whole(1), "a list of steps")] = ()
    """Steps for which to write a profiler trace and a memory snapshot, into `profiles/`."""
    profile_ranks: Annotated[tuple[int, ...], values.sequence(whole(0), "a list of ranks")] = (0,)
    """The ranks that are profiled."""


class Recovery(Section):
    max_restarts: Annotated[int, whole(0)] = 3
    """Restarts in a row without progress, before the run gives up."""
    hang_timeout_s: Positive = 600.0
    """Seconds in which no rank finishes a micro-batch, before a step counts as hung."""
    silence_timeout_s: Annotated[float | None, real(above=5) | NULL] = None
    """Seconds of silence before a node counts as lost. Null: `hang_timeout_s`, within 15 to 90."""
    join_timeout_s: Positive = 1800.0
    """Seconds for which nodes that start themselves wait for one that is missing or lost."""
    spare_nodes: Annotated[int, whole(0)] = 0
    """Idle nodes that stand by to replace a failed one."""
    min_nodes: OptionalSize = None
    """The fewest nodes to continue on after one is lost. Null: as many as at the start."""
    max_skipped_steps: Count = 50
    """Skipped updates in a row that count as divergence."""
    spike_factor: Annotated[float | None, real(above=1) | NULL] = 10.0
    """Skip an update whose gradient norm is this many times the recent norm. Null: never."""
    blow_up_factor: Annotated[float | None, real(above=1) | NULL] = 1.5
    """A loss this many times its lowest level so far counts as blown up. Null: never."""
    blow_up_steps: Count = 100
    """Steps in a row with a blown-up loss that count as divergence."""
    window_steps: Annotated[int, whole(4, 10_000)] = 100
    """Recent steps that define the usual norm and loss. No spike is detected before this many."""
    max_rollbacks: Annotated[int, whole(0)] = 3
    """Rollbacks allowed over the whole run. The next divergence ends it."""


_TIME_LIMIT = values.pattern(r"(\d+-)?\d+(:\d\d?){0,2}|unlimited", "a time such as 48:00:00 or 2-00:00:00")
_Options = Annotated[tuple[str, ...], values.sequence(values.TEXT, "a list of text")]


class Slurm(Section):
    nodes: Size = 1
    """Nodes that train, not counting `recovery.spare_nodes`."""
    gpus_per_node: Annotated[int | None, whole(0, 1024, suffixes=False) | NULL] = None
    """GPUs on each node. Null: 8, or none with `train.device: cpu`."""
    cpus_per_task: OptionalSize = None
    """CPU cores on each node. Null: 4 for each GPU, or the whole node with 8 GPUs."""
    time: Annotated[str | None, _TIME_LIMIT | NULL] = None
    """One job's time limit."""
    save_margin_s: Positive = 300.0
    """Seconds before the time limit at which to save and requeue; at most a third of the job."""
    partition: OptionalText = None
    """sbatch's `--partition`."""
    prepare_partition: OptionalText = None
    """The partition for `pretrain submit --prepare`, which needs no GPUs. Null: `partition`."""
    account: OptionalText = None
    """sbatch's `--account`."""
    qos: OptionalText = None
    """sbatch's `--qos`."""
    constraint: OptionalText = None
    """sbatch's `--constraint`."""
    options: _Options = ()
    """Further sbatch options, such as `--mem=500G`. One that asks for GPUs replaces `gpus_per_node`."""
    prepare_options: _Options = ()
    """Further sbatch options for the job of `pretrain submit --prepare`, which gets none of `options`."""
