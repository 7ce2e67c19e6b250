"""The [slurm] section."""

from gputrim.common.config.section import Section


class SlurmSettings(Section):
    """How gputrim reaches Slurm."""
