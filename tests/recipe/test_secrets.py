"""What counts as a secret, what does not, and how a recipe gets along without its secrets."""

import pytest

from launcher.core.errors import InputError
from launcher.core.redaction import redact, redact_options
from launcher.recipe.changes import differences
from launcher.recipe.load import (
    check_has_secrets,
    dump_recipe,
    load_recipe,
    recipe_from_text,
    secrets_environment,
    shipped_files,
    without_secrets,
)

OWN_MODEL = ["model.factory=net.py:build"]


@pytest.fixture(autouse=True)
def _no_secret_is_known_yet(monkeypatch):
    monkeypatch.setattr("launcher.core.redaction._known", set())


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("--export=ALL,HF_TOKEN=@@,NCCL_DEBUG=INFO", "abc"),
        ("--export=WANDB_API_KEY=@@", "0a1b2c3d"),
        ("export AWS_SECRET_ACCESS_KEY='@@'", "wJal/K7MD+ENG"),
        ("AWS_ACCESS_KEY_ID=@@ PGPASSWORD=@@ MY_SERVICE_TOKEN=@@ HF_TOKEN_2=@@", "letmein"),
        ("--set model.options.api_key=@@", "letmein"),
        ("options: {hub_token: @@, layers: 2}", "not-the-real-one"),
        ("options:\n  password: @@\n  layers: 2", "letmein"),
        ("{'token': '@@', \"clientSecret\": \"@@\"}", "a1b2c3d4e5"),
        ("DB_PASSWORD=@@ and HF_TOKEN=@@", "#$tr0ng"),
        ("STORE_KEY=@@", "123456789"),
        ("login --password @@ --verbose", "hunter2"),
        ("Cannot reach https://@@@example.org/a.jsonl", "me:p@ss"),
        ("s3://@@@bucket/a and http:/@@@proxy:3128", "me:wJal/K7MD"),
        ("https_proxy=@@@proxy:3128 HTTP_PROXY=HTTP://@@@proxy", "me:letmein"),
        ("--export=MYSQL_PWD=@@,AUTH=@@,TOKEN_HF=@@", "letmein"),
        ("curl -u @@ https://example.org; curl --user=@@ -O", "me:letmein"),
        ("https://a.example/api/data?code=@@", "aB3" * 10),
        ("(https://a.example/b?parts=1,2&filter[x]=a(1)&sig=@@), then", "f00d"),
        ("git clone https://@@@example.org/a.git", "a1b2c3"),
        ("url: /a.bin?X-Amz-Date=@@&X-Amz-Signature=@@&part=2 (Caused by", "f00d"),
        ("https://a.example/b?sv=2024&sig=@@", "x%2By%3D"),
        ("https://a.example/b?download=1&token=@@", "abc"),
        ("Authorization: Bearer @@ was refused", "abc.def"),
        ("401: @@ is not valid.", "hf_" + "aB3" * 11),
        ("401: @@ is not valid.", "ghp_" + "aB3" * 12),
        ("401: @@ is not valid.", "sk-proj-" + "aB3_" * 9),
        ("401: @@ is not valid.", "AKIA" + "AB12" * 4),
    ],
)
def test_a_secret_is_removed_and_nothing_else(text, secret):
    expected = text.replace("@@", "<redacted>")
    assert redact(text.replace("@@", secret)) == expected == redact(expected)


@pytest.mark.parametrize(
    "text",
    [
        "train.tokens=20B data.sources.a.max_tokens=1000000000 tokens: 5B sample_tokens=32",
        'eos_token=</s> pad_token: \'<pad>\' "bos_token": "start-of-text-1" EOS_TOKEN=END eos_token_id=2',
        "data.tokenizer=meta-llama/Llama-3.2-1B tokenizer: secret-labs/token-model-2 --tokenizer gpt2",
        "experts_per_token=2 image_token: <image> TOKENIZERS_PARALLELISM=false key=value sort_key=length",
        "HF_TOKEN_PATH=/home/me/token --export=ALL,HF_TOKEN,MAX_TOKENS=4096 PWD=/home/me",
        "Weights & Biases has no API key (set WANDB_API_KEY, or run `wandb login`). HF_TOKEN: not set",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1 HF_TOKEN=$HF_TOKEN password: {answer} mask_token=[MASK]",
        "runs/secret-model: step 3 of 8\n    token = tokenizer.encode(text)\n    secret = table[0]",
        "Unexpected token: comma. The end-of-text token is 50256, and the pad token: 12345678",
        "hf://datasets/me/web@main ssh://git@example.org/a http://node:8080/a@b me@example.org",
        "https://example.org/a?download=true&se=1 runs/sk-learn-corpus-experiment-2 hf_hub_download",
        "docker run -u 1000:1000 --user $UID:$GID https://example.org/a?code=en TOKEN_BUDGET=large",
        *(path.read_text() for path in shipped_files().values()),
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


def test_the_values_of_secret_variables_are_found_without_their_names(monkeypatch, tmp_path):
    variables = {"STORE_API_KEY": "plainwords", "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path)}
    for name, value in (variables | {"MAX_TOKENS": "everything", "A_TOKEN": "true"}).items():
        monkeypatch.setenv(name, value)
    assert redact(f"plainwords everything true {tmp_path}") == f"<redacted> everything true {tmp_path}"


def test_a_recipes_secrets_are_found_without_their_names():
    load_recipe("tiny", ["slurm.options=['--export=ALL,DB_PASSWORD=two [odd] words,A=b']"])
    assert redact("refused two [odd] words") == "refused <redacted>"
    assert redact_options(["--api-key", "abc", "--lr", "3"]) == ["--api-key", "<redacted>", "--lr", "3"]


def test_whatever_stands_under_a_secret_option_is_secret():
    options = "{credentials: {user: me, word: '$ecret'}, token: abc, headers: {Authorization: Token x}}"
    stored = without_secrets(load_recipe("tiny", [*OWN_MODEL, f"model.options={options}"]).recipe)
    assert stored["model"]["options"] == {
        "credentials": {"user": "<redacted>", "word": "<redacted>"},
        "token": "<redacted>",
        "headers": {"Authorization": "<redacted>"},
    }


def test_a_long_value_in_a_message_is_redacted_before_it_is_cut():
    with pytest.raises(InputError) as refusal:
        load_recipe("tiny", [f"train.steps=https://me:{'hunter2' * 10}@example.org"])
    assert "hunter2" not in str(refusal.value)


def test_what_decides_the_training_is_stored_as_it_is(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    words = ["data.sources.secret={path: postgres/api_key=3/*.csv, template: 'password: x1 {a}'}"]
    words += ["output=runs/hf_smollm2continuedpretraining"]
    words += [*OWN_MODEL, "model.options={eos_token: end-of-text, top_k_per_token: 2, key: rotary}"]
    words += ["model.options.secret_dim=4096"]
    loaded = load_recipe("tiny", words)
    assert recipe_from_text(dump_recipe(loaded.recipe), loaded.path).recipe == loaded.recipe


def test_a_stored_recipe_equals_its_original_and_gets_its_secrets_back(monkeypatch):
    def recipe(secret, table="a"):
        options = (
            f"{{api_key: {secret}, tables: ['https://x.example/{table}?Expires={secret}&sig={secret}']}}"
        )
        words = [*OWN_MODEL, f"model.options={options}", f"slurm.options=['--export=HF_TOKEN={secret}']"]
        return load_recipe("tiny", words)

    loaded = recipe("first")
    text = dump_recipe(loaded.recipe)
    assert "first" not in text
    stored = recipe_from_text(text, loaded.path)
    assert not differences(stored.recipe, loaded.recipe) + differences(loaded.recipe, recipe("second").recipe)
    (change,) = differences(loaded.recipe, recipe("second", table="b").recipe)
    assert change.key == "model.options.tables" and "first" not in str(change) and "second" not in str(change)

    with pytest.raises(InputError, match=r"--set model.options.api_key="):
        check_has_secrets(stored.recipe)
    for name, value in secrets_environment(loaded.recipe, with_slurm=True).items():
        monkeypatch.setenv(name, value)
    assert recipe_from_text(text, loaded.path).recipe == loaded.recipe
