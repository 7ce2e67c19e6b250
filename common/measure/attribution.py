"""Whose is a reading? Start from what the scheduler allocated, and attach what can be proved."""

from dataclasses import replace

from gputrim.common.records.jobs import Job
from gputrim.common.records.samples import DeviceReading, Moment, NodeSample

# Schedulers may round an end down to the second, while the job's processes are still there.
_END_ROUNDING_S = 1.0
_DRIVER_MIB = 1024  # the most that a card uses on no process's behalf


def moment_of(job: Job, node: str, sample: NodeSample) -> Moment | None:
    """None if the sample lies outside this attempt."""
    host = next((host for host in sample.jobs if host.job_id == job.id), None)
    until = sample.at
    if job.ended_at is not None:
        until = min(until, job.ended_at + (_END_ROUNDING_S if host else 0))
    interval_s = until - max(sample.at - sample.interval_s, job.key.started_at)
    if interval_s <= 0:
        return None

    devices = {device.gpu_index: device for device in sample.devices}
    touched = [
        device.gpu_index
        for device in sample.devices
        if any(process.job_id == job.id for process in device.processes or ())
    ]
    given = [slot.gpu_index for slot in job.slots if slot.node == node] if job.slots else touched
    # On a card that it was not given, either the job or the numbering is astray. Its own cards
    # would read idle, so nothing is said about them.
    astray = any(index not in given for index in touched)
    gpus = tuple(
        DeviceReading(uuid="", gpu_index=index)
        if astray or index not in devices
        else _own_part(devices[index], job)
        for index in given
    )
    traffic = [rate for rate in (sample.network_mib_s, sample.infiniband_mib_s) if rate is not None]
    return Moment(
        key=job.key,
        node=node,
        at=until,
        interval_s=interval_s,
        gpus=gpus,
        host=host,
        network_mib_s=sum(traffic) if traffic else None,
        shared=any(_has_neighbour(devices[index], job) for index in touched),
        evicted=job.id in sample.evicted,
    )


def _has_neighbour(device: DeviceReading, job: Job) -> bool:
    """A process that holds no memory is the previous job's, on its way out."""
    return any(p.job_id != job.id and p.memory_mib != 0 for p in device.processes or ())


def _own_part(device: DeviceReading, job: Job) -> DeviceReading:
    if device.processes is None or _hides_processes(device):
        return _bare(device) if job.held.is_share else replace(device, processes=None)
    own = tuple(process for process in device.processes if process.job_id == job.id)
    memory_mib = _total([process.memory_mib for process in own])
    if len(own) == len(device.processes) and (own or not job.held.is_share):
        # Alone on the card. The card's own total stands in where a process gives no figure.
        return device if memory_mib is None else replace(device, memory_mib=round(memory_mib))
    if not own and any(process.job_id is None for process in device.processes):
        # A leftover of an earlier job, or this job's own container: there is no telling.
        return _bare(device)
    busy = _total([process.busy for process in own])
    if busy is None and device.busy == 0:
        busy = 0.0
    elif busy == 0 and device.busy and _may_work_unseen(device):
        busy = None
    return replace(
        _bare(device),
        memory_mib=None if memory_mib is None else round(memory_mib),
        busy=None if busy is None else min(busy, 1.0),
        processes=own,
    )


def _may_work_unseen(device: DeviceReading) -> bool:
    """A busy card's work may be a job's under another name: an MPS server's, or a container's."""
    processes = device.processes or ()
    return not processes or any(p.job_id is None and p.busy for p in processes)


def _hides_processes(device: DeviceReading) -> bool:
    """Inside a container, a driver may list no process on a card that is full."""
    listed_mib = _total([process.memory_mib for process in device.processes or ()])
    return listed_mib is not None and (device.memory_mib or 0) - listed_mib > _DRIVER_MIB


def _total(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


def _bare(device: DeviceReading) -> DeviceReading:
    """What is true of a card whoever uses it."""
    return DeviceReading(
        uuid=device.uuid,
        gpu_index=device.gpu_index,
        model=device.model,
        simulated=device.simulated,
        memory_total_mib=device.memory_total_mib,
        temperature_c=device.temperature_c,
        throttle_reasons=device.throttle_reasons,
        xid_errors=device.xid_errors,
    )
