"""A source's ids are those of transformers' AutoTokenizer, in training and in the saved copy."""

import io
import json
import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from launcher.core.errors import InputError
from launcher.data import tokenizer as pieces
from launcher.data.corpus import open_corpus
from launcher.data.tokenizer import load_tokenizer, read_tokenizer
from launcher.recipe.sections import Data

WORDS = ["river", "Stone", "lamp", "naïve", "日本語", "🙂", "2024", "1234567", "it's", "x=1;", "-----"]
GAPS = [" ", " ", " ", "  ", "\n", "\n\n", "\t", " \n", ""]
SPELLED = ["<s>", "</s>", "<|turn|>", "[SEP]", "<|endoftext|>", "<think>"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def text(seed, words, spelled=(), gaps=GAPS):
    chosen = random.Random(seed)
    return "".join(chosen.choice(gaps) + chosen.choice([*WORDS, *spelled]) for _ in range(words))


CORPUS = [*(text(seed, 30) for seed in range(60)), "<|>[]/ SEP turn endoftext think Q:A ?"]


def trained(model, trainer, normalizer=None, pre_tokenizer=None, start=False):
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.train_from_iterator(CORPUS, trainer)
    if start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def byte_level(*before, start=False):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet)
    scheme = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not before)
    backend = trained(models.BPE(), trainer, None, pre_tokenizers.Sequence([*before, scheme]), start)
    backend.decoder = decoders.ByteLevel()
    return backend


def with_spaces(normalizer=None, pre_tokenizer=None):
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=SPECIAL)
    return trained(models.BPE(unk_token="<unk>"), trainer, normalizer, pre_tokenizer, start=True)


def save(folder, backend, tokenizer_class="PreTrainedTokenizerFast", **config):
    if backend:
        backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class} | config))


def llama_3(folder):
    """Digits go in threes, counted from the start of a number."""
    pattern = tokenizers.Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
    save(folder, byte_level(pre_tokenizers.Split(pattern, "isolated"), start=True), **NAMED)


def class_rebuilds_it(folder):
    """As SmolLM2: the class leaves out the file's splitting of digits."""
    save(folder, byte_level(pre_tokenizers.Digits(individual_digits=True)), "GPT2Tokenizer", **NAMED)


def tokens_in_the_config(folder):
    backend = byte_level()
    size = backend.get_vocab_size()
    added = {
        size: {"content": "<think>", "special": False},
        size + 1: {"content": "<|end|>", "special": True},
    }
    save(folder, backend, added_tokens_decoder=added, eos_token="<|end|>")


def vocab_and_merges(folder):
    backend = byte_level()
    backend.model.save(str(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"<think>": backend.get_vocab_size()}))
    (folder / "special_tokens_map.json").write_text(json.dumps(NAMED | {"pad_token": "<|turn|>"}))
    save(folder, None, "GPT2Tokenizer", add_bos_token=True)


def llama_2(folder):
    """Its normalizer puts a space before each text, and it has no pre-tokenizer."""
    prefix = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    save(folder, with_spaces(prefix), **NAMED)


def mistral(folder):
    scheme = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    save(folder, with_spaces(None, scheme), "LlamaTokenizer", **NAMED)


def strips_around_tokens(folder):
    backend = with_spaces(None, pre_tokenizers.Metaspace())
    backend.add_special_tokens(
        [tokenizers.AddedToken("<|turn|>", lstrip=True, rstrip=True, normalized=False)]
    )
    save(folder, backend, **NAMED)


def sentencepiece_model(folder):
    import sentencepiece

    settings = {"vocab_size": 330, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **settings)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    save(folder, None, "LlamaTokenizer", add_bos_token=True, additional_special_tokens=["<|turn|>"])


def unigram(folder):
    trainer = trainers.UnigramTrainer(vocab_size=90, special_tokens=SPECIAL, unk_token="<unk>")
    save(folder, trained(models.Unigram(), trainer, None, pre_tokenizers.Metaspace(), start=True), **NAMED)


def word_piece(folder):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<|turn|>"]
    trainer = trainers.WordPieceTrainer(vocab_size=120, special_tokens=special)
    parts = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    trained(models.WordPiece(), trainer, *parts).model.save(str(folder))
    save(folder, None, "BertTokenizer", additional_special_tokens=["<|turn|>"])


FAMILIES = [llama_3, class_rebuilds_it, tokens_in_the_config, vocab_and_merges, llama_2, mistral]
FAMILIES += [strips_around_tokens, sentencepiece_model, unigram, word_piece]
HUB = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]


class Pair:
    """One tokenizer, as we load it and as transformers does."""

    def __init__(self, spec):
        from transformers import AutoTokenizer

        self.ours, self.auto = load_tokenizer(str(spec)), AutoTokenizer.from_pretrained(spec)
        self.end = self.auto.sep_token_id if self.auto.eos_token is None else self.auto.eos_token_id

    def document(self, text, split=True):
        """With one end token, which WordPiece adds by itself."""
        ids = self.auto(text, split_special_tokens=split)["input_ids"]
        return ids if ids[-1] == self.end else [*ids, self.end]


@pytest.fixture(
    scope="module",
    params=[*FAMILIES, *(pytest.param(name, marks=pytest.mark.hub) for name in HUB)],
    ids=lambda family: getattr(family, "__name__", family),
)
def pair(request, tmp_path_factory):
    if isinstance(request.param, str):
        return Pair(request.param)
    request.param(folder := tmp_path_factory.mktemp("tokenizer"))
    return Pair(str(folder))


def rows(*records):
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "a.jsonl"


@pytest.mark.parametrize("special_tokens", [False, True])
def test_documents_have_the_ids_of_auto_tokenizer(pair, read, special_tokens):
    texts = [f"lamp{text(seed, seed % 25, SPELLED)} lamp" for seed in range(60)]
    tokens = read(rows(*({"text": each} for each in texts)), pair.ours, special_tokens=special_tokens)
    assert tokens == [token for each in texts for token in pair.document(each, split=not special_tokens)]


@pytest.mark.parametrize("gaps", [GAPS, ["\n"], [""]], ids=["spaces", "lines", "unbroken"])
def test_a_long_document_has_the_ids_of_the_whole(pair, read, monkeypatch, encoded, gaps):
    monkeypatch.setattr(pieces, "PIECE_CHARS", 1500)
    digits = "".join(random.Random(0).choices("0123456789", k=3001))
    whole = (
        text(1, 1500, ["<s>", "a</s>", "<think>"], gaps)
        + digits
        + "-" * 2999
        + " " * 700
        + text(2, 1500, (), gaps)
    )
    Path("a.txt").write_text(whole)
    assert read("a.txt", pair.ours) == pair.document(whole)
    if gaps is GAPS or not pair.ours.is_unigram:
        assert max(map(len, encoded)) < len(whole) / 2


def test_a_templates_special_tokens_are_tokens_and_a_fields_are_text(pair, read):
    turn = "<|turn|>" if "<|turn|>" in pair.auto.get_vocab() else "<|endoftext|>"
    template = f"Q {turn}{{q}} {turn} A:{turn}\n{{a}}"
    records = [{"q": text(seed, 5), "a": text(-seed, 4)} for seed in range(20)]
    expected = [token for each in records for token in pair.document(template.format(**each), split=False)]
    assert read(rows(*records), pair.ours, template=template) == expected

    def turns(**settings):
        tokens = read(rows({"q": f"lamp {turn}", "a": "lamp"}), pair.ours, template=template, **settings)
        return tokens[:-1].count(pair.auto.convert_tokens_to_ids(turn))

    # Unigram's own vocabulary holds the special tokens, so transformers cannot keep them text either.
    spelled = pair.document(turn)[:-1].count(pair.auto.convert_tokens_to_ids(turn))
    assert (turns(), turns(special_tokens=True)) == (3 + spelled, 4)


def test_the_saved_copy_gives_the_same_ids(pair, tmp_path):
    from transformers import AutoTokenizer

    ours = pair.ours
    for name, content in ours.files().items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    texts, saved = [text(seed, 20, SPELLED) for seed in range(20)], AutoTokenizer.from_pretrained(tmp_path)
    for split in (False, True):
        expected = pair.auto(texts, split_special_tokens=split)["input_ids"]
        assert saved(texts, split_special_tokens=split)["input_ids"] == expected
    assert set(saved.all_special_ids) >= set(pair.auto.all_special_ids)
    for again in (read_tokenizer(tmp_path), load_tokenizer(str(tmp_path))):
        assert (again.fingerprint, again.start_ids) == (ours.fingerprint, ours.start_ids)
    assert read_tokenizer(tmp_path).files() == ours.files()


@pytest.mark.parametrize(("family", "bos"), [(llama_3, False), (class_rebuilds_it, True)])
def test_bos_overrides_the_tokenizer_in_training_and_in_the_saved_copy(tmp_path, family, bos):
    from transformers import AutoTokenizer

    family(tmp_path)
    plain = AutoTokenizer.from_pretrained(tmp_path)("lamp", add_special_tokens=False)["input_ids"]
    expected, tokenizer = [1, *plain] if bos else plain, load_tokenizer(str(tmp_path)).with_bos(bos)
    data = Data(seq_len=1, validation=0, sources={"a": rows({"text": "lamp"})})
    for each in (load_tokenizer(str(tmp_path)), tokenizer):  # The cache must not serve the first's tokens.
        stream = open_corpus(data, each, 999).splits["a"].stream
    assert stream.read(0, len(stream)).tolist() == [*expected, 2]
    assert tokenizer.encode_prompts(["lamp"]) == [expected]
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_bytes(content)
    assert AutoTokenizer.from_pretrained(tmp_path)("lamp")["input_ids"] == expected


def test_a_template_that_starts_and_ends_the_document_doubles_neither_token(tmp_path, read):
    llama_3(tmp_path)
    path = rows({"q": "lamp", "a": "river"})
    plain = read(path, tmp_path, template="{q} {a}", prompt_loss=False)
    assert (plain[0], plain[-1]) == (~1, 2)
    assert read(path, tmp_path, template="<s>{q} {a}</s>", prompt_loss=False) == plain


def test_masking_is_refused_where_a_templates_end_token_would_hide_the_question():
    source = {"path": rows({"q": "a", "a": "b"}), "template": "{q}<|endoftext|>{a}"}
    with pytest.raises(InputError, match="between its fields"):
        open_corpus(Data(sources={"a": source}, mask_documents=True), load_tokenizer("bytes"), 257)


def test_a_special_token_without_a_row_in_the_model_is_refused(tmp_path, read):
    tokens_in_the_config(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "</s>"}))
    path, vocab = rows({"text": "lamp"}), load_tokenizer(str(tmp_path)).vocab_size - 1
    assert read(path, tmp_path, vocab)[-1] == 2
    for settings in ({"template": "{text}<|end|>"}, {"special_tokens": True}):
        with pytest.raises(InputError, match=r"special token <\|end\|>"):
            read(path, tmp_path, vocab, **settings)


def test_a_stretch_that_cannot_be_cut_is_refused_beyond_a_limit(tmp_path, read, monkeypatch):
    llama_3(tmp_path)
    monkeypatch.setattr(pieces, "PIECE_CHARS", 1500)
    monkeypatch.setattr(pieces, "MAX_PIECE_CHARS", 6000)
    Path("a.txt").write_text("2024" * 2000)
    with pytest.raises(InputError, match="over 6,000 characters in a row"):
        read("a.txt", tmp_path)


@pytest.mark.parametrize("read_chars", [1, 7, 1 << 17])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_line_that_is_only_an_end_mark_ends_a_document(tmp_path, read, monkeypatch, read_chars, line_end):
    monkeypatch.setattr("launcher.data.readers.text._READ_CHARS", read_chars)
    llama_3(tmp_path)
    pair = Pair(tmp_path)
    documents = ["river\n\nlamp\n", "\n\n</s> lamp\nlamp <|endoftext|>\n", "2024\n"]
    content = "<|endoftext|>\n{}<|endoftext|>\n\n</s>\n{} <|endoftext|> \n{}</s>".format(*documents)
    for name, ending in (("a.txt", ""), ("b.txt", "\n\n")):
        Path(name).write_text(content + ending, newline=line_end)
        assert read(name, tmp_path) == [token for each in documents for token in pair.document(each)]
    short = read("a.txt", tmp_path, max_document_chars=12, skip_broken=True)
    assert short == pair.document(documents[0]) + pair.document(documents[2])
