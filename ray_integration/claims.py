"""What the hook told the service about a task or an actor, which Ray's tables do not show."""

from dataclasses import dataclass, replace

from gputrim.common.records.decisions import Decision, Mode
from gputrim.common.records.jobs import Job, Resources, Workload


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    name: str
    user: str
    account: str
    requested: Resources
    workload: Workload | None
    ticket: str | None
    share_mib: int | None = None
    trimmed: bool = False
    is_rerun: bool = False
    failed: bool = False

    @classmethod
    def of(cls, job: Job) -> "Claim":
        return cls(
            name=job.name,
            user=job.user,
            account=job.account,
            requested=job.requested,
            workload=job.workload,
            ticket=job.ticket,
            share_mib=job.held.gpu_memory_mib,
            trimmed=job.trimmed,
            is_rerun=job.is_rerun,
        )

    @classmethod
    def granted(cls, decision: Decision) -> "Claim":
        claim = cls.of(decision.job)
        if decision.resources and decision.mode is Mode.ENFORCE:
            return replace(claim, trimmed=True, share_mib=decision.resources.gpu_memory_mib)
        return claim

    def applied_to(self, job: Job) -> Job:
        """`job.requested` is what Ray was asked for, which is the grant if it was trimmed."""
        granted = replace(job.held, gpu_memory_mib=self.share_mib)
        return replace(
            job,
            name=self.name,
            user=self.user,
            account=self.account,
            workload=self.workload,
            ticket=self.ticket,
            requested=self.requested if self.trimmed else job.requested,
            granted=granted if self.trimmed else job.granted,
            trimmed=self.trimmed,
            is_rerun=self.is_rerun,
        )
