"""The hub's models that shipped recipes name, for tests that download nothing."""


def config(kind, layers, hidden, heads, kv_heads, ffn, vocab, positions, **more):
    names = (
        "num_hidden_layers",
        "hidden_size",
        "num_attention_heads",
        "num_key_value_heads",
        "intermediate_size",
    )
    sizes = dict(zip(names, (layers, hidden, heads, kv_heads, ffn), strict=True))
    return {"model_type": kind, "vocab_size": vocab, "max_position_embeddings": positions, **sizes, **more}


# The sizes in the published config.json of each model that a shipped recipe names.
HUB_CONFIGS = {
    "Qwen/Qwen2.5-Coder-7B-Instruct": config("qwen2", 28, 3584, 28, 4, 18_944, 152_064, 32_768),
    "Qwen/Qwen3-8B-Base": config("qwen3", 36, 4096, 32, 8, 12_288, 151_936, 32_768),
    "HuggingFaceTB/SmolLM2-135M": config(
        "llama", 30, 576, 9, 3, 1536, 49_152, 8192, tie_word_embeddings=True
    ),
}
