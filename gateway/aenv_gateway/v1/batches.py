"""The plain API's routes for batches."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, Path
from fastapi.responses import StreamingResponse

from aenv_client import Batch, BatchInfo
from aenv_gateway.context import Context
from aenv_gateway.v1 import models
from aenv_gateway.v1.routes import new_router

router = new_router("/batches")

_LINES, _TAR = "application/x-ndjson", "application/x-tar"


async def _batch(gateway: Context, batch: Annotated[str, Path(alias="id")]) -> Batch:
    return await gateway.fleet.batch(batch)


Found = Annotated[Batch, Depends(_batch)]


def _streams(media_type: str) -> dict[str, Any]:
    return {"response_class": StreamingResponse, "responses": {200: {"content": {media_type: {}}}}}


@router.post("", status_code=201)
async def submit_batch(gateway: Context, body: models.NewBatch) -> BatchInfo:
    """Hand declared episodes over to the fleet's runners."""
    options = body.model_dump(exclude={"tasks"}, exclude_none=True)
    return (await gateway.fleet.submit(body.tasks, local_files=False, **options)).info


@router.get("")
async def list_batches(gateway: Context) -> models.Batches:
    """Oldest first."""
    return models.Batches(batches=[batch.info for batch in await gateway.fleet.batches()])


@router.get("/{id}")
async def get_batch(batch: Found) -> BatchInfo:
    """How far it has got."""
    return batch.info


@router.get("/{id}/results", **_streams(_LINES))
async def read_results(batch: Found, follow: bool = False) -> StreamingResponse:
    """A line of JSON for each episode that has ended. With `follow`, until the batch has.

    A reply that is cut off was ended by an error, such as the batch's own failure.
    """
    lines = (f"{record.to_json()}\n" async for record in batch.results(follow=follow))
    return StreamingResponse(lines, media_type=_LINES)


@router.get("/{id}/files/{file}", **_streams(_TAR))
async def read_collected_file(batch: Found, file: str) -> StreamingResponse:
    """A collected file or folder as a tar archive, by its value in a result's `files`."""
    pieces = aiter(batch.archive(file))
    first = await anext(pieces)  # so that an unknown one gets an error's status

    async def all_pieces() -> AsyncIterator[bytes]:
        yield first
        async for piece in pieces:
            yield piece

    return StreamingResponse(all_pieces(), media_type=_TAR)


@router.post("/{id}/cancel")
async def cancel_batch(batch: Found) -> BatchInfo:
    """Its episodes stop. The results that it has are kept."""
    return await batch.cancel()


@router.delete("/{id}", status_code=204)
async def delete_batch(batch: Found) -> None:
    """Its episodes stop, and its results and files go."""
    await batch.delete()
