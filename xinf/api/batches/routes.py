"""OpenAI's `/v1/files` and `/v1/batches`. A key reaches only its own."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request
from starlette.datastructures import FormData, UploadFile
from starlette.responses import FileResponse

from xinf.api.access import Access, allow
from xinf.api.batches.desk import Desk
from xinf.api.forms import form_parts, takes_form, validated
from xinf.api.routing import Calling, GuardedRoute, body_chunks, body_limit
from xinf.batch.disk import explained
from xinf.errors import InvalidRequestError, RequestTooLargeError
from xinf.protocol.batch import (
    MAX_FILE_BYTES,
    MAX_FILENAME_CHARS,
    Batch,
    BatchRequest,
    FileDeleted,
    FileForm,
    FileObject,
    Page,
)

router = APIRouter(prefix="/v1", route_class=GuardedRoute)

_FORM_BYTES = 2**14  # for all of an upload but its file
_CHUNK_BYTES = 2**21


async def _desk(request: Request) -> Desk:
    desk: Desk = request.app.state.batches
    return desk


Batches = Annotated[Desk, Depends(_desk)]


@router.post("/files", openapi_extra=takes_form(FileForm))
@allow(Access.INFERENCE)
@body_limit(MAX_FILE_BYTES + _FORM_BYTES)
async def create_file(request: Request, desk: Batches, caller: Calling) -> FileObject:
    files, owner = desk.files, caller.name
    files.records.check_room(owner)
    if (declared := int(request.headers.get("content-length", 0)) - _FORM_BYTES) > MAX_FILE_BYTES:
        raise _too_large()
    files.check_quota(owner, max(declared, 0))

    with files.reserving(owner) as reserve, explained("store the upload"):

        async def counted() -> AsyncGenerator[bytes, None]:
            size = -_FORM_BYTES
            async for chunk in body_chunks(request):
                reserve(max(size := size + len(chunk), 0))
                files.check_quota(owner)
                yield chunk

        async with form_parts(request, counted()) as parts:
            form = validated(FileForm, _fields(parts))
            upload, name = _checked(form.file)
            reserve(upload.size or 0)
            files.check_quota(owner)
            file_id, content = files.records.new_id(), _content(upload)
            return await files.add(file_id, owner, name, "batch", form.expires_after, content)


@router.get("/files")
@allow(Access.INFERENCE)
async def list_files(
    desk: Batches,
    caller: Calling,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Page[FileObject]:
    own = (record.file for record in desk.files.records if record.is_visible_to(caller))
    wanted = [file for file in own if purpose in (None, file.purpose)]
    return desk.files.records.page(wanted, after, limit, order)


@router.get("/files/{file_id}")
@allow(Access.INFERENCE)
async def describe_file(file_id: str, desk: Batches, caller: Calling) -> FileObject:
    return desk.files.records.find(caller, file_id).file


@router.get("/files/{file_id}/content", response_class=FileResponse)
@allow(Access.INFERENCE)
async def read_file(file_id: str, desk: Batches, caller: Calling) -> FileResponse:
    record = desk.files.records.find(caller, file_id)
    # A browser must never show an upload as a page of this server's.
    return FileResponse(
        desk.files.content_path(record.id),
        headers={"X-Content-Type-Options": "nosniff"},
        media_type="application/octet-stream",
        filename=f"{record.id}.jsonl",
    )


@router.delete("/files/{file_id}")
@allow(Access.INFERENCE)
async def delete_file(file_id: str, desk: Batches, caller: Calling) -> FileDeleted:
    desk.delete_file(caller, file_id)
    return FileDeleted(id=file_id)


@router.post("/batches")
@allow(Access.INFERENCE)
async def create_batch(body: BatchRequest, desk: Batches, caller: Calling) -> Batch:
    return await desk.create(caller, body)


@router.get("/batches")
@allow(Access.INFERENCE)
async def list_batches(
    desk: Batches,
    caller: Calling,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Page[Batch]:
    own = [desk.describe(record) for record in desk.records if record.is_visible_to(caller)]
    return desk.records.page(own, after, limit, "desc")


@router.get("/batches/{batch_id}")
@allow(Access.INFERENCE)
async def describe_batch(batch_id: str, desk: Batches, caller: Calling) -> Batch:
    return desk.describe(desk.records.find(caller, batch_id))


@router.post("/batches/{batch_id}/cancel")
@allow(Access.INFERENCE)
async def cancel_batch(batch_id: str, desk: Batches, caller: Calling) -> Batch:
    return await desk.cancel(caller, batch_id)


def _fields(parts: FormData) -> dict[str, Any]:
    """OpenAI's SDK sends an object as `expires_after[seconds]`."""
    fields: dict[str, Any] = {}
    for path, part in parts.multi_items():
        name, is_nested, member = path.removesuffix("]").partition("[")
        place = fields.setdefault(name, {}) if is_nested else fields
        if not isinstance(place, dict) or (key := member if is_nested else name) in place:
            raise InvalidRequestError(f"{path:.80}: it is given twice.", param=name[:80])
        place[key] = part
    return fields


def _checked(file: object) -> tuple[UploadFile, str]:
    if not isinstance(file, UploadFile):
        raise InvalidRequestError("file: send a file, as `curl -F file=@NAME` does.", param="file")
    if len(name := file.filename or "upload") > MAX_FILENAME_CHARS:
        problem = f"file: its name may have {MAX_FILENAME_CHARS} characters, and has {len(name)}."
        raise InvalidRequestError(problem, param="file")
    if not file.size:
        raise InvalidRequestError("file: it is empty.", param="file")
    if file.size > MAX_FILE_BYTES:
        raise _too_large()
    return file, name


def _too_large() -> RequestTooLargeError:
    problem = f"file: it may have {MAX_FILE_BYTES >> 20} MiB. Split it, or use `xinf batch`."
    return RequestTooLargeError(problem, param="file")


async def _content(upload: UploadFile) -> AsyncIterator[bytes]:
    while chunk := await upload.read(_CHUNK_BYTES):
        yield chunk
