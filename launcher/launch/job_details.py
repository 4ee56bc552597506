"""What Slurm has granted a job, or what a waiting one asks for."""

import re
from dataclasses import dataclass

from launcher.recipe.sbatch import even_slots
from launcher.slurm import fields_of, gpus_in, node_names, show_job


@dataclass(frozen=True)
class JobDetails:
    gpus_by_node: dict[str, int]
    """Empty while the job waits."""
    nodes: int
    gpus: int
    gpu_type: str | None
    other_gres: list[str]
    """What else it has on each node, such as `nic:1`."""
    cpus: int
    cpus_per_task: int
    time: str | None
    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None
    command: str
    """The script's path. Before Slurm 23.02, its arguments follow."""

    @property
    def slots(self) -> list[int]:
        """The ranks that each node would run."""
        return [gpus or 1 for gpus in self.gpus_by_node.values()] or even_slots(self.gpus, self.nodes)


def job_details(job: str, *, insist: bool = False) -> JobDetails | None:
    """None if Slurm does not answer."""
    if (shown := show_job(job, insist=insist, details=True)) is None:
        return None
    fields = fields_of(shown)
    granted = {
        name: gpus_in(gres)
        for names, gres in re.findall(r"^ +Nodes=(\S+) .*\bGRES=(\S*)", shown, re.MULTILINE)
        for name in node_names(names)
    }
    gpus_by_node = {name: gpus.count if gpus else 0 for name, gpus in granted.items()}
    nodes = len(granted) or _number(fields, "NumNodes")
    per_node = [re.sub(r"^gres[:/]", "", each) for each in fields.get("TresPerNode", "").split(",") if each]
    # --gres comes after the script's --gpus-per-node, and replaces it.
    asked = [
        (gpus_in(fields.get("TresPerJob", "")), 1),
        (next(filter(None, map(gpus_in, reversed(per_node))), None), nodes),
        (gpus_in(fields.get("TresPerTask", "")), _number(fields, "NumTasks")),
    ]
    wanted = next((gpus.times(times) for gpus, times in asked if gpus and gpus.count), None)
    kind = next(filter(None, granted.values()), wanted)
    command = re.search(r"^ +Command=(.*)", shown, re.MULTILINE)
    return JobDetails(
        gpus_by_node=gpus_by_node,
        nodes=nodes,
        gpus=sum(gpus_by_node.values()) if granted or not wanted else wanted.count,
        gpu_type=kind.type if kind else None,
        other_gres=[each for each in per_node if gpus_in(each) is None],
        cpus=_number(fields, "NumCPUs"),
        cpus_per_task=_number(fields, "CPUs/Task"),
        time=limit if (limit := fields.get("TimeLimit", ""))[:1].isdecimal() else None,
        partition=fields.get("Partition"),
        account=fields.get("Account"),
        qos=fields.get("QOS"),
        constraint=fields.get("Features"),
        command=command[1] if command else "",
    )


def _number(fields: dict[str, str], name: str) -> int:
    """Of a range, the least."""
    match = re.match(r"[1-9]\d*", fields.get(name, ""))
    return int(match[0]) if match else 1
