import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRIVATE = re.compile(r"\b(torch|dist|_aten)(\.\w+)*\._[a-zA-Z]|\._(cdata|get_backend|get_fsdp_state)\b")


def test_only_one_module_uses_torchs_private_parts():
    def uses_any(path):
        return PRIVATE.search(re.sub(r'"[^"\n]*"', "", path.read_text()))

    sources = [*ROOT.glob("launcher/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    assert [path.name for path in sources if uses_any(path)] == ["torch_private.py"]
