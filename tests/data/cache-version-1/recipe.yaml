model: {layers: 1, hidden: 8, heads: 2, ffn: 8}
train: {steps: 1}
data:
  tokenizer: bytes
  seq_len: 4
  cache: cache
  sources:
    whole: rows.jsonl
    limited: {path: rows.jsonl, max_tokens: 40}
    answers: {path: rows.jsonl, template: "{q} {a}", prompt_loss: false}
    hub: {path: hf://datasets/acme/text, config: en, revision: v1}
