"""The [idle] section."""

from fnmatch import fnmatchcase

from pydantic import Field

from gputrim.common.config.section import PolicySection, Seconds, Section, Share
from gputrim.common.records.jobs import Job


class JobSelection(Section):
    """A job is selected when any one of the lists names it."""

    users: frozenset[str] = frozenset()
    """Jobs of these users."""
    accounts: frozenset[str] = frozenset()
    """Jobs of these accounts."""
    partitions: frozenset[str] = frozenset()
    """Jobs in these partitions."""
    qos: frozenset[str] = frozenset()
    """Jobs with one of these QOS."""
    reservations: frozenset[str] = frozenset()
    """Jobs in these reservations."""
    names: tuple[str, ...] = ()
    """Jobs or actors whose name matches one of these shell patterns; `"*"` selects all."""

    def selects(self, job: Job) -> bool:
        return (
            job.user in self.users
            or job.account in self.accounts
            or job.partition in self.partitions
            or job.qos in self.qos
            or job.reservation in self.reservations
            or any(fnmatchcase(job.name, pattern) for pattern in self.names)
        )


class IdleSettings(PolicySection):
    """When idle GPUs are taken back. A job is silent while its GPUs, CPUs and I/O all are."""

    never_used_after_s: Seconds = Field(default=10 * 60, gt=0)
    """Warn a job that never touched its GPUs, and has little to lose, after this much silence."""
    abandoned_after_s: Seconds = Field(default=30 * 60, gt=0)
    """Warn any other job after this much silence. Also the time after which a job is reported
    as hung, or one of its GPUs as unused."""
    server_after_s: Seconds = Field(default=2 * 3600, gt=0)
    """Warn a server after this long without a request."""
    grace_s: Seconds = 15 * 60
    """Time from the warning to the next step."""
    checkpoint_s: Seconds = 5 * 60
    """Time that a job gets to write a checkpoint, if it asked for a signal."""
    startup_s: Seconds = 2 * 3600
    """For this long, a job that is busy on the host only is starting up. Then its owner is told."""

    cpu_cores_above: float = Field(default=0.05, ge=0)
    """CPU use on a node that counts as work."""
    io_mib_s_above: float = Field(default=0.01, ge=0)
    """Reading and writing on a node that counts as work."""
    max_gap_s: Seconds = 60
    """After a longer gap in the measurements, the count of silent time starts again."""

    only_when_needed: bool = True
    """Release only when a waiting job could use the GPU, or a paid node can then stop."""
    release_hung: bool = False
    """Also release jobs that are probably hung. Otherwise they are only reported."""
    release_partly_used: bool = False
    """Also release working jobs that leave some of their GPUs unused. This loses work."""
    max_releases_per_hour: int = Field(default=10, ge=0)
    """The most jobs released in any 60 minutes."""
    mass_idle_jobs: int = Field(default=5, ge=2)
    """Stop warning and releasing when at least this many jobs, and `mass_idle_share` of the
    measured ones, stop using their GPUs within `mass_idle_window_s`. An array counts once."""
    mass_idle_share: Share = 0.25
    """See `mass_idle_jobs`."""
    mass_idle_window_s: Seconds = 10 * 60
    """See `mass_idle_jobs`."""

    max_keep_s: Seconds = 24 * 3600
    """The longest exemption that `gputrim keep` gives."""
    exempt: JobSelection = Field(default_factory=JobSelection)
    """Jobs that are never warned, released or charged for idling."""
    releasable: JobSelection = Field(default_factory=JobSelection)
    """Jobs that are released although they may hold unsaved state: interactive sessions with GPU
    memory in use, parts of heterogeneous jobs, and Ray work with a live owner or a name. Others
    are only reported."""
