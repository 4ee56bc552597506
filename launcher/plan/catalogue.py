"""The GPU catalogue: the shipped cards, with the user's additions and overrides on top."""

import difflib
import os
import re
import statistics
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from launcher.errors import InputError

SHIPPED = Path(__file__).with_name("gpus.yaml")
CATALOGUE_VARIABLE = "PRETRAIN_GPUS"
MARKETPLACES = frozenset({"vastai"})
"""Providers whose cheapest listing is one host's offer, which may be gone tomorrow."""

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Share = Annotated[float, Field(gt=0, le=1, strict=True)]


class Gpu(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    family: str | None = None
    device_name: str | None = None
    """Words that the driver's name for the card contains, where `name` does not give them."""
    memory_mib: Positive
    unified_memory: bool = False
    """Whether that memory is also the machine's RAM, as in a DGX Spark."""
    fp16_tflops: Positive
    bf16_tflops: Positive | None = None
    fp8_tflops: Positive | None = None
    fp32_share: Share = 0.125
    memory_gb_s: Positive
    link_gb_s: Positive = 31
    network_gbit_s: Positive = 12.5
    gpus_per_node: Annotated[int, Field(gt=0, strict=True)] = 8
    power_w: Positive | None = None
    matmul_share: Share = 0.65
    attention_share: Share = 0.35
    usd_per_hour: Positive | None = None
    quotes: dict[str, Positive] = {}
    price_date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$")] | None = None
    for_sale: bool = True
    assumed: tuple[str, ...] = ()
    source: str | None = None

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_mib * 2**20)

    @property
    def price_usd_per_hour(self) -> float | None:
        """The user's own price, or else the median quote."""
        if self.usd_per_hour is not None:
            return self.usd_per_hour
        return statistics.median(self.quotes.values()) if self.quotes else None

    @property
    def price_is_firm(self) -> bool:
        """Whether the price rests on more than a marketplace's quote, so that cards may be ranked by it."""
        return self.usd_per_hour is not None or bool(self.quotes.keys() - MARKETPLACES)

    @property
    def speed_is_known(self) -> bool:
        return self.family not in ("cpu", "unknown")

    def peak_flops(self, precision: str) -> float | None:
        """Dense FLOP/s, or None where the card cannot compute in this precision."""
        tflops = {
            "fp32": self.fp16_tflops * self.fp32_share,
            "fp16": self.fp16_tflops,
            "bf16": self.bf16_tflops,
            "fp8": self.fp8_tflops if self.bf16_tflops else None,
        }[precision]
        return None if tflops is None else tflops * 1e12


Catalogue = dict[str, Gpu]


def load_catalogue(user_file: Path | None = None) -> Catalogue:
    """The shipped cards, then those of `user_file`, or of the file that $PRETRAIN_GPUS names."""
    shipped = _read(SHIPPED)
    families, entries = shipped["families"], shipped["gpus"]
    catalogue = {name: _build(name, entry, families, SHIPPED) for name, entry in entries.items()}
    if user_file is None and os.environ.get(CATALOGUE_VARIABLE):
        user_file = Path(os.environ[CATALOGUE_VARIABLE])
    if user_file is None:
        return catalogue
    for written, entry in _user_entries(user_file).items():
        name = next((known for known in entries if _words(known) == _words(written)), written)
        base = dict(entries.get(name, {}))
        if entry.keys() & {"usd_per_hour", "quotes"}:
            base.pop("price_date", None)  # The shipped date belongs to the shipped quotes.
        base["assumed"] = [key for key in base.get("assumed", []) if key not in entry]
        if entry.get("price_date") is not None:
            entry["price_date"] = str(entry["price_date"])  # YAML reads an unquoted date as a date.
        if isinstance(entry.get("family"), str):
            entry["family"] = entry["family"].lower()
        catalogue[name] = _build(name, base | entry, families, user_file)
    return catalogue


def find_gpu(name: str, catalogue: Catalogue) -> Gpu:
    """The card that a user names, in any letter case."""
    for gpu in catalogue.values():
        if _words(gpu.name) == _words(name):
            return gpu
    by_lower = {known.lower(): known for known in catalogue}
    near = [known for lower, known in by_lower.items() if name.lower() in lower] or [
        by_lower[lower] for lower in difflib.get_close_matches(name.lower(), by_lower, n=4, cutoff=0.5)
    ]
    hint = f" The nearest names are {', '.join(near)}." if near else ""
    raise InputError(
        f"The catalogue has no GPU named {name!r}.{hint}\n"
        "`pretrain plan --list-gpus` shows them all, and --catalogue FILE adds your own."
    )


def match_device(device_name: str, catalogue: Catalogue) -> Gpu | None:
    """The card behind a name that torch or NVML reports, such as `NVIDIA A100-SXM4-80GB`."""
    reported = set(_words(device_name))
    matches = []
    for gpu in catalogue.values():
        wanted = set(_words(gpu.device_name or gpu.name))
        # A Ti, a laptop part or a MIG slice shares a card's name but not its speed.
        if wanted <= reported and not (reported - wanted) & {"ti", "super", "laptop", "mig", "max", "d"}:
            matches.append((len(wanted), gpu))
    return max(matches, key=lambda match: match[0])[1] if matches else None


def device_peak_flops(device_name: str, precision: str) -> float | None:
    """The denominator of MFU, or None for an unknown device. fp8 runs are rated against the bf16 peak."""
    gpu = match_device(device_name, load_catalogue())
    return None if gpu is None else gpu.peak_flops("bf16" if precision == "fp8" else precision)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _read(path: Path) -> Any:
    try:
        # The C loader is ten times as fast, and this runs at every start.
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(path.read_bytes())
        root = loader.get_single_node()
        _refuse_repeated_keys(root, path)
        return None if root is None else loader.construct_document(root)
    except OSError as error:
        raise InputError(f"Cannot read the GPU catalogue {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{path}{line}: this is not valid YAML: {error.problem}. Indent with spaces, not tabs, "
            "put a plain space after each colon, and leave out any ``` lines."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} cannot be read as YAML in UTF-8: {error}") from error


def _refuse_repeated_keys(node: yaml.Node | None, path: Path, depth: int = 3) -> None:
    """YAML would keep the last one silently."""
    if not isinstance(node, yaml.MappingNode) or depth == 0:
        return
    seen = set()
    for key, value in node.value:
        if str(key.value) in seen:
            raise InputError(f"{path}:{key.start_mark.line + 1}: {key.value} is given twice. Keep one.")
        seen.add(str(key.value))
        _refuse_repeated_keys(value, path, depth - 1)


def _user_entries(path: Path) -> dict[str, dict[str, Any]]:
    document = _read(path)
    entries = document.get("gpus") if isinstance(document, dict) and len(document) == 1 else None
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise InputError(
            f"{path}: a catalogue has the one key `gpus`, with a mapping for each card. For example:\n"
            "gpus:\n  H100-SXM: {usd_per_hour: 2.10}"
        )
    return {str(name): {str(key): value for key, value in entry.items()} for name, entry in entries.items()}


def _build(name: str, entry: dict[str, Any], families: dict[str, dict[str, float]], path: Path) -> Gpu:
    family = entry.get("family")
    if family is not None and str(family) not in families:
        raise InputError(f"{path}: gpus.{name}.family is {family!r}. Use one of {', '.join(families)}.")
    if type(entry.get("memory_mib")) in (int, float) and 0 < entry["memory_mib"] < 1024:
        raise InputError(
            f"{path}: gpus.{name}.memory_mib is {entry['memory_mib']}, but the unit is MiB, not GB. "
            "Use the total that nvidia-smi shows."
        )
    try:
        return Gpu.model_validate({**families.get(str(family), {}), **entry, "name": name})
    except ValidationError as error:
        raise InputError("\n".join(_explain(path, name, problem) for problem in error.errors())) from error


def _explain(path: Path, name: str, problem: Any) -> str:
    field = ".".join(map(str, problem["loc"]))
    where = f"{path}: gpus.{name}.{field}"
    if problem["type"] == "missing":
        return f"{where} is missing. {name} is not a shipped card, so it needs this figure."
    if problem["type"] == "extra_forbidden":
        near = difflib.get_close_matches(field.lower(), Gpu.model_fields, n=1, cutoff=0.4)
        return f"{where} is not a field. " + (f"Did you mean {near[0]}?" if near else "See docs/planner.md.")
    if field == "price_date":
        return f"{where} is {problem['input']!r}. Write it as YYYY-MM-DD."
    if problem["type"] == "float_type":
        return f"{where} is {problem['input']!r}. Write a plain number, such as 2.5, with no unit or quotes."
    return f"{where} is {problem['input']!r}. {problem['msg']}."
