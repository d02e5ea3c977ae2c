"""What a node's sandboxes have been given, and what they use."""

import os
import shutil
from typing import Any

from aenv_broker.reports import NodeLoad, SandboxUsage, Usage
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.sharing import SharingMeter
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.system.configuration import NodeConfiguration

_NOTHING = dict.fromkeys(Usage.model_fields, 0)


async def measure_sandboxes(sandboxes: list[Sandbox], sharing: SharingMeter) -> list[SandboxUsage]:
    await sharing.refresh(sandbox.machine for sandbox in sandboxes if sandbox.machine)
    return list(map(_usage_of, sandboxes))


def _usage_of(sandbox: Sandbox) -> SandboxUsage:
    info, machine, waits = sandbox.info, sandbox.machine, sandbox.guest.waits
    facts: dict[str, Any] = {"id": info.id, "state": info.state}
    facts |= {"is_waiting": waits.is_running, "waited_seconds": sandbox.countdown.waited_seconds}
    if not machine:
        return SandboxUsage(**facts, **_NOTHING)
    return SandboxUsage(
        **facts,
        vcpu=info.resources.vcpu,
        cpu_seconds=machine.cpu_seconds(),
        memory_bytes=info.resources.memory_mb << 20,
        memory_used_bytes=machine.used_bytes(),
        disk_bytes=machine.disk_bytes,
        disk_used_bytes=machine.written_bytes(),
        delayed_seconds=machine.delayed_seconds(),
    )


def measure_node(
    configuration: NodeConfiguration, admission: Admission, each: list[SandboxUsage]
) -> NodeLoad:
    memory, disk = admission.memory(), shutil.disk_usage(configuration.layout.folder)
    return NodeLoad(
        node=configuration.node,
        sandboxes=each,
        host_cpus=len(os.sched_getaffinity(0)),
        host_memory_bytes=memory.total,
        available_memory_bytes=max(0, memory.available),
        host_disk_bytes=disk.total,
        available_disk_bytes=disk.free,
        **{name: sum(getattr(usage, name) for usage in each) for name in _NOTHING},
    )
