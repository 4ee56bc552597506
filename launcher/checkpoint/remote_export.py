"""Copy an export to a bucket and back, so that a partial copy never looks like a model."""

from pathlib import Path

from pydantic import ValidationError

from launcher.checkpoint.export_folder import RECORD, Record, model_in, staged
from launcher.checkpoint.lease import Lease
from launcher.core import bucket
from launcher.core.errors import InputError
from launcher.recipe.hf_config import CONFIG_FILE


def record_at(url: str) -> Record | None:
    try:
        return Record.model_validate_json(bucket.read(f"{url}/{RECORD}")[0])
    except (bucket.Missing, ValidationError):
        return None


def check_replaceable_at(url: str) -> None:
    if (present := bucket.children(url)[1]) and record_at(url) is None:
        raise InputError(
            f"{url} holds {present[0].name}, and is not an export of ours. "
            "Move it away, or choose another checkpoint.remote."
        )


def send_export(folder: Path, url: str, lease: Lease) -> None:
    """Make the bucket's export that of the folder. Objects that no export wrote stay."""
    if (record := model_in(folder)) is None or (earlier := record_at(url)) == record:
        return
    check_replaceable_at(url)
    names = {name: size for name, size in record.files.items() if (folder / name).is_file()}
    _begin_replacing(
        url, lease, record.model_copy(update={"files": (earlier.files if earlier else {}) | names})
    )
    for name in sorted(names.keys() - {CONFIG_FILE}):
        lease.renew()
        bucket.upload(folder / name, f"{url}/{name}")
    lease.renew()
    bucket.delete([f"{url}/{name}" for name in (earlier.files if earlier else ()) if name not in names])
    bucket.upload(folder / CONFIG_FILE, f"{url}/{CONFIG_FILE}")
    bucket.write(f"{url}/{RECORD}", record.encode())


def withdraw_export(url: str, lease: Lease) -> None:
    """Make the bucket's export no longer count as the run's model. Its weights stay until the next one."""
    if record := record_at(url):
        _begin_replacing(url, lease, record)


def fetch_export(url: str, folder: Path) -> None:
    """Download the bucket's export, if it has a whole one."""
    if (record := record_at(url)) is None or record.checkpoint is None:
        return
    stored = {each.name: each for each in bucket.children(url)[1]}
    if record.files.keys() <= stored.keys():
        with staged(folder, record) as stage:
            for name in record.files:
                bucket.download(stored[name], stage / name)


def _begin_replacing(url: str, lease: Lease, record: Record) -> None:
    lease.renew()
    bucket.write(f"{url}/{RECORD}", record.model_copy(update={"checkpoint": None}).encode())
    bucket.delete([f"{url}/{CONFIG_FILE}"])  # transformers loads nothing without it.
