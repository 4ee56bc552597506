"""`python -m launcher.cli.batch`: what slurm/pretrain.sh runs, once, on the job's first node."""

import os
import sys

from launcher.cli.supervise import supervise
from launcher.cli.worker import parse_request
from launcher.core.errors import InputError, PretrainError
from launcher.core.logs import log_to_console
from launcher.core.redaction import redact_console
from launcher.core.slurm import job_id
from launcher.launch.hosts import allocated_hosts, in_allocation
from launcher.launch.script import DEFAULT_RECIPE
from launcher.launch.slurm import job_details
from launcher.launch.snapshot import use_copied_modules
from launcher.launch.submission import warn_if_changed

if __name__ == "__main__":
    log_to_console()
    redact_console(stdout=True)
    request = parse_request(None, default_recipe=DEFAULT_RECIPE)
    try:
        if not in_allocation():
            raise InputError("This is not a Slurm job. Submit the script with sbatch, or use `pretrain run`.")
        job = job_details(job_id() or "", retry=True)
        # Only a batch job can be requeued, and salloc's shell or srun may run the script too.
        batch_job = job_id() if os.environ.get("ENVIRONMENT") == "BATCH" else None
        hosts = allocated_hosts("train", job, batch_job)
        use_copied_modules()
        warn_if_changed(request.recipe)
        sys.exit(supervise(request, hosts, batch_job, job))
    except PretrainError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
