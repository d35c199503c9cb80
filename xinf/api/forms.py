"""Reads a multipart form by the rules of a JSON body: within a limit, and with nothing ignored."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from xinf.api.routing import body_chunks
from xinf.errors import InvalidRequestError
from xinf.protocol.body import MAX_FIELDS, Body, explain

_MULTIPART = "multipart/form-data"

Form = TypeVar("Form", bound=Body)


def takes_form(form: type[Body]) -> dict[str, Any]:
    """The `openapi_extra` of a route that calls `read_form`."""
    content = {_MULTIPART: {"schema": form.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


async def read_form(request: Request, form: type[Form]) -> Form:
    async with form_parts(request, body_chunks(request)) as parts:
        return validated(form, await _fields(parts))


@asynccontextmanager
async def form_parts(
    request: Request, chunks: AsyncGenerator[bytes, None]
) -> AsyncIterator[FormData]:
    """A file of over 1 MiB waits on disk, in the system's temporary folder."""
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != _MULTIPART:
        raise InvalidRequestError(f"Send the body as {_MULTIPART}, as `curl -F` does.")
    parser = MultiPartParser(request.headers, chunks, max_files=MAX_FIELDS, max_fields=MAX_FIELDS)
    try:
        parts = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequestError(f"body: not a valid form: {error}", param="body") from None
    try:
        yield parts
    finally:
        await parts.close()


def validated(form: type[Form], fields: dict[str, Any]) -> Form:
    try:
        return form.model_validate(fields)
    except ValidationError as error:
        raise explain(error.errors()[0]) from None


async def _fields(parts: FormData) -> dict[str, Any]:
    """A repeated field is a list, with or without "[]" after its name. A blank one is unset."""
    fields: dict[str, list[str | bytes]] = {}
    for name, part in parts.multi_items():
        if part != "":
            value = await part.read() if isinstance(part, UploadFile) else part
            fields.setdefault(name.partition("[")[0], []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}
