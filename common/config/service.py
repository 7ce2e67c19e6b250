"""The [service], [store], [notify] and [prices] sections."""

from pathlib import Path

from pydantic import Field, NonNegativeFloat

from gputrim.common.config.section import Seconds, Section


class ServiceSettings(Section):
    """The service, and how agents and commands reach it."""

    host: str = "127.0.0.1"
    """The address to listen on. Agents on other hosts need one that they can reach."""
    port: int = Field(default=9642, ge=0, le=65535)
    """The TCP port. 0 leaves only the unix socket in `run_dir`."""
    url: str | None = Field(default=None, pattern=r"^https?://[^/\s]+/?$")
    """Where agents and commands on other hosts find the service, such as `http://head:9642`.
    On the service's own host they use the unix socket."""
    tls_certificate: Path | None = None
    """With `tls_key`, serves the TCP port over TLS."""
    tls_key: Path | None = None
    """The certificate's private key."""
    tls_ca: Path | None = None
    """What clients check the certificate against, in place of the system's authorities."""
    token_file: Path | None = None
    """A secret whose holder has an operator's rights. On Ray, the cluster's token is used."""
    metrics_token_file: Path | None = None
    """A secret that shows its holder the metrics that name users, and nothing else."""
    munge_socket: Path | None = None
    """MUNGE's socket, where it is not the default."""
    operators: tuple[str, ...] = ()
    """Users who may see and exempt every job, besides root and the service's own user."""
    interval_s: Seconds = Field(default=30, gt=0)
    """Time between looks at the scheduler."""
    save_interval_s: Seconds = Field(default=300, gt=0)
    """Time between saves of running jobs' figures. Agents keep their samples until then."""


class StoreSettings(Section):
    """Where runs are kept, and for how long."""

    url: str | None = None
    """A `postgresql://` URL. Unset, a SQLite file in `state_dir` is used."""
    keep_runs_s: Seconds = 400 * 86400
    """How long runs are kept."""
    keep_details_s: Seconds = 45 * 86400
    """How long timelines and decisions are kept."""


class NotifySettings(Section):
    """How owners are told, besides their job's terminal or output."""

    smtp_host: str | None = None
    """The mail relay. Unset, no mail is sent."""
    smtp_port: int = 25
    """The relay's port."""
    sender: str = "gputrim"
    """The From address."""
    mail_domain: str | None = None
    """Mail goes to USER@this domain. Unset, it goes to the bare user name."""
    webhook_file: Path | None = None
    """Holds a URL that receives each notice as JSON, with `user`, `subject` and `text`. Such a URL
    is often a secret, so make the file readable only by the service."""


class Prices(Section):
    """What a card costs for an hour."""

    currency: str = "USD"
    """The label beside every cost."""
    gpu_hour: NonNegativeFloat = 2.0
    """For a type that is not listed. The default is a placeholder: set your own."""
    by_gpu_type: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """By the scheduler's name for the type or MIG profile."""
    owned_hardware: bool = True
    """The cards are paid for either way, so freed hours are capacity and not cash."""

    def per_hour(self, gpu_type: str | None) -> float:
        return self.by_gpu_type.get(gpu_type or "", self.gpu_hour)
