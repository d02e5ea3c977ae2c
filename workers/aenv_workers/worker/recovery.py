"""Taking over from an earlier worker: adopt what still runs, and be truthful about the rest."""

import logging

from aenv_broker.errors import AenvError, SandboxFailed
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, SandboxInfo
from aenv_broker.shards import Share
from aenv_workers.machine.factory import Machines
from aenv_workers.sandboxes.records import RecordWriter
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.store.formats import Manifest
from aenv_workers.store.snapshots import SnapshotStore

log = logging.getLogger(__name__)

_WAS_RUNNING = frozenset({State.RUNNING, State.PAUSING, State.SNAPSHOTTING, State.FORKING})
_WAS_PAUSED = frozenset({State.PAUSED, State.RESUMING})


async def recover(
    registry: Registry, writer: RecordWriter, machines: Machines, store: SnapshotStore
) -> None:
    await _review_saved_states(registry.share, writer, store, await writer.replay(registry.node))
    infos = await writer.replay(registry.node)
    # A fork is all or none, and the caller of an interrupted one never learnt the children's ids.
    broken_forks = {info.fork for info in infos if info.fork and info.state == State.CREATING}
    adoptable = {
        info.id: info.egress
        for info in infos
        if info.state in _WAS_RUNNING | _WAS_PAUSED
        and not (info.saved_as or info.fork in broken_forks)
    }
    adopted = await machines.adopt(adoptable)
    swapped = _review_swapped(registry.share, store, adoptable.keys() - adopted.keys())
    await store.resume_uploads()
    for info in infos:
        if info.state == State.KILLING:
            await registry.close_record(info, SandboxFailed("its node restarted"))
            continue
        sandbox, machine = registry.add(info), adopted.get(info.id)
        try:
            if not (machine or info.saved_as or info.id in swapped):
                raise SandboxFailed(f"its node restarted while it was {info.state}")
            await sandbox.adopt(machine, swapped.get(info.id), running=info.state in _WAS_RUNNING)
        except AenvError as error:
            await sandbox.end(SandboxFailed(str(error)))


def _review_swapped(share: Share, store: SnapshotStore, wanted: set[str]) -> dict[str, Manifest]:
    """One that has a VMM again may have run on since."""
    found = store.staging.swapped(share.has)
    for sandbox in found.keys() - wanted:
        store.staging.remove_swapped(sandbox)
    return {sandbox: state for sandbox, state in found.items() if sandbox in wanted}


async def _review_saved_states(
    share: Share, writer: RecordWriter, store: SnapshotStore, owned: list[SandboxInfo]
) -> None:
    """A staged pause stands unless something later is known of its sandbox.

    A state that its sandbox has left must not be uploaded, or it could bring that back.
    """
    own = {info.id: info for info in owned}
    for manifest in list(store.staging.manifests()):
        if not (paused := manifest.sandbox) or not share.has(paused.id):
            continue
        changes = {"durability": Durability.NODE, "revision": paused.revision + 1}
        staged, known = paused.model_copy(update=changes), own.get(paused.id)
        if not known or (known.epoch, known.revision) < (staged.epoch, staged.revision):
            await writer.commit(staged)
            known = await writer.records.find(paused.id) or staged
        if known.state.is_final or known.saved_as != manifest.id:
            store.discard_soon(manifest.id)
            if paused.id not in own:
                writer.forget(paused.id)
