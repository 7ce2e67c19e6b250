"""The [slurm] section."""

from pathlib import Path

from pydantic import Field

from gputrim.common.config.section import Seconds, Section


class SlurmSettings(Section):
    """How gputrim reaches Slurm."""

    submit_timeout_s: Seconds = Field(default=0.05, gt=0, le=5)
    """How long the controller waits for an answer about a submission. After one timeout it stops
    asking for ten seconds. A change takes effect with the next `gputrim slurm install`."""
    bin_dir: Path | None = None
    """The folder that holds `scontrol` and the other commands. Unset, they are found on PATH."""
    conf: Path | None = None
    """`slurm.conf`, where it is not at Slurm's default place."""
