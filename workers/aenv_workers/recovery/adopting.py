"""Taking over from an earlier worker: adopt what still runs, and be truthful about the rest."""

import logging

from pydantic import ValidationError

from aenv_broker.errors import AenvError, SandboxFailed
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, Fault, SandboxInfo
from aenv_workers.sandboxes.handover import Handover
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.machine import Machine
from aenv_workers.sandboxes.record import Record
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.supervision import launch_calls
from aenv_workers.vmm.process import VmmProcess, keeper_of

log = logging.getLogger(__name__)

_WAS_RUNNING = frozenset({State.RUNNING, State.PAUSING, State.SNAPSHOTTING, State.FORKING})
_WAS_PAUSED = frozenset({State.PAUSED, State.RESUMING})


async def recover(host: Host, registry: Registry) -> None:
    await _review_saved_states(host, await host.ledger.replay(host.id))
    infos = await host.ledger.replay(host.id)
    # A fork is all or none, and the caller of an interrupted one never learnt the children's ids.
    broken_forks = {info.fork for info in infos if info.fork and info.state == State.CREATING}
    adoptable = {
        info.id: info
        for info in infos
        if info.state in _WAS_RUNNING | _WAS_PAUSED
        and not (info.saved_as or info.fork in broken_forks)
    }
    machines = await _adopt_machines(host, adoptable)
    await host.exports.release_all_but([*machines, *(m.process.name for m in machines.values())])
    await host.networks.finish_adopting()
    await host.store.resume_uploads()
    for info in infos:
        if info.state == State.KILLING:
            await close_record(host, info, SandboxFailed("its node restarted"))
            continue
        sandbox, machine = registry.add(info), machines.get(info.id)
        try:
            if not machine and not info.saved_as:
                raise SandboxFailed(f"its node restarted while it was {info.state}")
            await sandbox.adopt(machine, running=info.state in _WAS_RUNNING)
        except AenvError as error:
            await sandbox.end(SandboxFailed(str(error)))


async def close_record(host: Host, info: SandboxInfo, cause: AenvError) -> None:
    """Of a sandbox of which this node has nothing else left."""
    if info.saved_as and info.state == State.KILLING:  # else it may be uploaded, and wanted
        host.store.discard_soon(info.saved_as)
    record = Record(info, host.ledger)
    state = State.KILLED if info.state == State.KILLING else State.FAILED
    gone = dict.fromkeys(("expires_at", "durability", "saved_as"))
    record.move(state, cause=info.cause or Fault.of(cause), **gone)
    await record.publish()


async def _review_saved_states(host: Host, owned: list[SandboxInfo]) -> None:
    """A staged pause stands unless something later is known of its sandbox.

    A state that its sandbox has left must not be uploaded, or it could bring that back.
    """
    ledger, own = host.ledger, {info.id: info for info in owned}
    for manifest in list(host.store.staging.manifests()):
        if not (paused := manifest.sandbox):
            continue
        changes = {"durability": Durability.NODE, "revision": paused.revision + 1}
        staged, known = paused.model_copy(update=changes), own.get(paused.id)
        if not known or (known.epoch, known.revision) < (staged.epoch, staged.revision):
            await ledger.commit(staged)
            known = await ledger.records.find(paused.id) or staged
        if known.state.is_final or known.saved_as != manifest.id:
            host.store.discard_soon(manifest.id)
            if paused.id not in own:
                ledger.forget(paused.id)


async def _adopt_machines(host: Host, owners: dict[str, SandboxInfo]) -> dict[str, Machine]:
    running = await keeper_of(host.layout).call(launch_calls.LIST, launch_calls.Nothing())
    machines: dict[str, Machine] = {}
    for name in {*running.pids, *(folder.name for folder in host.layout.vms.iterdir())}:
        process = VmmProcess(host.layout, name)
        try:
            handover = Handover.read(process)
            if name in running.pids and handover.owner in owners.keys() - machines.keys():
                process.watch(running.pids[name])
                machines[handover.owner] = await Machine.adopt(
                    host, process, handover, owners[handover.owner].egress
                )
                continue
        except (OSError, ValidationError, AenvError) as error:
            log.info("removing %s, which is a spare or cannot be adopted: %s", name, error)
        await process.close()
    return machines
