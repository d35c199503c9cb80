"""The rows of a batch job, and the objects of OpenAI's `/v1/files` and `/v1/batches`."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import ConfigDict, Field, PlainValidator, WithJsonSchema

from xinf.protocol.body import Body
from xinf.protocol.fields import Inert, JsonObject, Label
from xinf.protocol.management import Reply

MAX_FILE_BYTES = 200 * 2**20
MAX_BATCH_ROWS = 100_000
MAX_FILENAME_CHARS = 255
DAY_SECONDS = 24 * 3600
RETENTION_SECONDS = 30 * DAY_SECONDS

Url = Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings"]
BatchStatus = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]

T = TypeVar("T")


def _check_id(value: Any) -> Any:
    if type(value) not in (str, int) or not 1 <= len(str(value)) <= 512:
        raise ValueError("an id should be a whole number, or a text of 1 to 512 characters")
    return value


RowId = Annotated[str | int, PlainValidator(_check_id)]


class ConversationRow(Body):
    conversation_id: RowId | None = None
    messages: list[Any]
    tools: list[Any] | None = None
    metadata: JsonObject | None = None

    # An output row has these too, and can be the input of the next turn.
    finish_reason: Inert = None
    logprobs: Inert = None
    usage: Inert = None
    error: Inert = None
    xinf: Inert = None


class RequestRow(Body):
    custom_id: RowId | None = None
    method: Literal["POST"] = "POST"
    url: Url | None = None
    body: JsonObject


class Lifetime(Body):
    model_config = ConfigDict(strict=False)  # a form's numbers are text

    anchor: Literal["created_at"]
    seconds: int = Field(ge=3600, le=RETENTION_SECONDS)


class FileForm(Body):
    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    purpose: Literal["batch"]
    expires_after: Annotated[
        Lifetime | None,
        WithJsonSchema({"type": "object", "description": "Its `anchor` and `seconds`."}),
    ] = None


class FileObject(Reply):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"


class FileDeleted(Reply):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class BatchRequest(Body):
    input_file_id: Label
    endpoint: Url
    completion_window: Literal["24h"]
    metadata: Metadata | None = None
    output_expires_after: Lifetime | None = None


class BatchProblem(Reply):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class BatchProblems(Reply):
    object: Literal["list"] = "list"
    data: list[BatchProblem]


class RequestCounts(Reply):
    total: int = 0
    completed: int = 0
    failed: int = 0


class InputDetails(Reply):
    cached_tokens: int = 0


class OutputDetails(Reply):
    reasoning_tokens: int = 0


class BatchUsage(Reply):
    input_tokens: int = 0
    input_tokens_details: InputDetails = InputDetails()
    output_tokens: int = 0
    output_tokens_details: OutputDetails = OutputDetails()
    total_tokens: int = 0


class Batch(Reply):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: Url
    input_file_id: str
    completion_window: Literal["24h"] = "24h"
    metadata: dict[str, str] | None = None
    model: str | None = None  # if all rows name the same one
    status: BatchStatus = "validating"
    errors: BatchProblems | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    request_counts: RequestCounts = RequestCounts()
    usage: BatchUsage = BatchUsage()

    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None


class Page(Reply, Generic[T]):
    object: Literal["list"] = "list"
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool
