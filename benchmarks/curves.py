"""Show that a change to the code changes no result: python -m benchmarks.curves FILE

The first call records losses, norms, saved tensors, exports and plans in FILE. Later calls compare with it
exactly, so they need the same machine and the same torch.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from launcher import api
from launcher.recipe.load import shipped_names
from tests.support.external import save_model
from tests.support.runs import Runs

FSDP, DEEPSPEED = "parallel.engine=fsdp", "parallel.engine=deepspeed"
BF16, TEACHER = "train.precision=bf16", "distill.teacher=llama"
EXAMPLE = Path(__file__).resolve().parents[1] / "examples/gated_conv.py"
COMMON = ["train.steps=5", "train.global_batch=12", "train.micro_batch=3"]
COMMON += ["eval.every=3", "eval.sample_tokens=2"]
METRICS = ("loss", "grad_norm", "lr", "loss_scale", "eval_loss", "tokens")
RUNS = {
    **{f"fsdp {n}": (2, FSDP, f"parallel.zero_stage={n}", "model.dropout=0.1") for n in range(4)},
    **{f"deepspeed {n}": (2, DEEPSPEED, f"parallel.zero_stage={n}") for n in range(4)},
    "auto": (1, "train.micro_batch=auto", "train.activation_checkpointing=auto", "parallel.zero_stage=auto"),
    "fsdp bf16": (2, BF16, "train.activation_checkpointing=selective", "model.qk_norm=true"),
    "deepspeed bf16": (2, DEEPSPEED, BF16, "parallel.zero_stage=3", "model.tie_embeddings=false"),
    "fp16": (2, DEEPSPEED, "train.precision=fp16", "parallel.zero_stage=2", "optimizer.name=adam"),
    "offload": (2, "parallel.zero_stage=3", "parallel.offload=all", "optimizer={name: sgd, momentum: 0.9}"),
    "hybrid": (4, "parallel.zero_stage=3", "parallel.shard_size=2"),
    "tensor": (4, "parallel.tensor=2", "parallel.zero_stage=0", "model.qkv_bias=true", "model.dropout=0.1"),
    "context": (2, "parallel.context=2", "data.mask_documents=true", "data.eos_id=1"),
    "tensor and context": (4, "parallel.tensor=2", "parallel.context=2", "model.qk_norm=true"),
    "distillation": (2, TEACHER, "distill.shard=true"),
    "deepspeed distillation": (2, DEEPSPEED, TEACHER, "train.loss=plain", "optimizer.name=sgd"),
    "init_from": (2, "model=null", "model.init_from=llama"),
    "hf": (2, DEEPSPEED, "parallel.zero_stage=3", "model.hf=gpt2", "model.init_from=gpt2"),
    "hf experts": (2, "model.hf=mixtral"),
    "factory": (2, f"model.factory={EXAMPLE}:GatedConv", "model.options={width: 16}", "model.vocab=257"),
    "compiled": (1, "train.compile=true"),
}
HARDWARE = (("h100-sxm", 64), ("a100-40gb", 8), ("b200", 512))


def result_of(runs: Runs, name: str) -> dict[str, Any]:
    tensors = runs.saved(name)[1]
    exported = sorted((runs.folder / name).glob("final/*.safetensors"))
    return {
        **{key: runs.curve(name, key) for key in METRICS},
        **{" ".join(key): digest(data.numpy().tobytes()) for key, data in tensors.items()},
        "export": [digest(path.read_bytes()[-4096:]) for path in exported],
    }


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def trained() -> dict[str, Any]:
    results = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        runs = Runs(folder)
        for kind in ("llama", "gpt2", "mixtral"):
            save_model(kind, kind)
        for name, (ranks, *words) in RUNS.items():
            runs.start(name, *COMMON, *words, ranks=ranks)
            results[name] = result_of(runs, name)
        runs.start("moved", *COMMON, "parallel.tensor=2", "--stop-after=2", ranks=2, status=75)
        runs.start("moved", *COMMON, DEEPSPEED, ranks=2)
        results["moved"] = result_of(runs, "moved")
    return results


def planned() -> dict[str, Any]:
    results = {}
    for name in shipped_names():
        for gpu, count in HARDWARE:
            try:
                results[f"{name} on {count} {gpu}"] = api.plan(name, gpu=gpu, gpus=count).as_json()
            except api.InputError:
                results[f"{name} on {count} {gpu}"] = {"refused": True}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--plans", action="store_true", help="compare only the plans")
    flags = parser.parse_args()
    found = json.loads(json.dumps(planned() | ({} if flags.plans else trained())))
    if not flags.file.exists():
        flags.file.write_text(json.dumps(found, indent=1))
        print(f"Recorded {len(found)} runs and plans.")
        return
    recorded = json.loads(flags.file.read_text())
    changed = [name for name in found if found[name] != recorded.get(name)]
    for name in changed:
        before = recorded.get(name, {})
        print(f"{name}: {[key for key in found[name] | before if found[name].get(key) != before.get(key)]}")
    print(f"{len(found) - len(changed)} of {len(found)} runs and plans are identical.")
    sys.exit(1 if changed else 0)


if __name__ == "__main__":
    main()
