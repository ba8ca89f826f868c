"""What torchrun, Slurm or MPI has told this process, through its environment."""

import os
from typing import NamedTuple

from tokenfeed._base.errors import ConfigError

# Each launcher's names for this process's number, and for how many processes there are.
TORCHRUN = ("RANK", "WORLD_SIZE")
_OTHERS = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),  # Open MPI.
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),  # MVAPICH.
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI.
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),  # LSF's jsrun.
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    # Slurm comes last, as mpirun within a job inherits the job's variables.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]
_NEIGHBOURS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


class Launch(NamedTuple):
    """This is process `number` of `total`, by the variables `names`."""

    number: int
    total: int
    names: tuple[str, str]


def launch(most: int) -> Launch | None:
    """None if no launcher started this process. Raises if there are over `most` processes."""
    for names in [TORCHRUN, *_OTHERS]:
        number, total = (os.environ.get(name, "").strip() for name in names)
        # A Slurm batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs only once.
        is_script = names[1] == "SLURM_NTASKS" and os.environ.get("ENVIRONMENT") == "BATCH"
        if not (number and total) or is_script:
            continue
        if not (number.isdecimal() and total.isdecimal() and int(number) < int(total) <= most):
            raise ConfigError(
                f"the environment has {names[0]}={number!r} and {names[1]}={total!r}, but that is "
                "not one of so many tasks. Correct or unset them."
            )
        return Launch(int(number), int(total), names)
    return None


def processes_on_this_machine() -> int:
    counts = (os.environ.get(name, "") for name in _NEIGHBOURS)
    return max(int(next(filter(str.isdecimal, counts), 1)), 1)
