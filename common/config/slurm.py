"""The [slurm] section."""

from pydantic import Field

from gputrim.common.config.section import Seconds, Section


class SlurmSettings(Section):
    """How gputrim reaches Slurm."""

    submit_timeout_s: Seconds = Field(default=0.05, gt=0, le=5)
    """How long the controller waits for an answer about a submission. After one timeout it stops
    asking for ten seconds. A change takes effect with the next `gputrim slurm install`."""
