"""What SLURM says about this process, and about the user's jobs."""

import os
import shutil
import subprocess
from collections.abc import Sequence


def timeout() -> float:
    """The seconds that a rank waits for the others before it takes them for lost."""
    return float(os.environ.get("QMTL_TIMEOUT") or 600)


def tasks() -> int:
    """How many copies of this command srun has started. A command typed into its shell (--pty) is the only one."""
    if "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        try:
            os.close(os.open("/dev/tty", os.O_RDONLY))
        except OSError:
            pass  # an srun that was typed into that shell passes on its variables, but not its terminal
        else:
            return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def own_share[Item](items: Sequence[Item]) -> Sequence[Item]:
    """In an array that `qmtl submit` queued, this task's items. Elsewhere, all of them."""
    if not os.environ.get("QMTL_BATCH_JOB") or "SLURM_ARRAY_TASK_ID" not in os.environ:
        return items
    index = int(os.environ["SLURM_ARRAY_TASK_ID"]) - int(os.environ["SLURM_ARRAY_TASK_MIN"])
    return items[index :: int(os.environ["SLURM_ARRAY_TASK_COUNT"])]


def job_id() -> str | None:
    """The batch job that slurm/job.sbatch runs this command in, as squeue writes it."""
    if "QMTL_BATCH_JOB" not in os.environ:
        return None
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def queue(jobs: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The state of each of these jobs, or of its array's tasks, and the reason for it. SLURM forgets ended jobs."""
    if not jobs or not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i|%T|%r", f"--jobs={','.join(jobs)}"]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return {job: (state, reason) for job, state, reason in (line.split("|", 2) for line in lines)}
