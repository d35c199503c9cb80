"""Batches through the openai SDK, which checks each reply against its own types."""

import openai

from tests.batch.rows import CHAT, jsonl, parse
from tests.servers import wait_until

ENDINGS = ("completed", "failed", "expired", "cancelled")


def sdk_for(server, key="unused"):
    url = f"{server.url}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


def upload(sdk, rows, name="in.jsonl", **fields):
    data = rows if isinstance(rows, bytes) else jsonl(rows).encode()
    return sdk.files.create(file=(name, data), purpose="batch", **fields)


def submit(sdk, rows, endpoint=CHAT, **fields):
    file_id = upload(sdk, rows).id
    return sdk.batches.create(
        input_file_id=file_id, endpoint=endpoint, completion_window="24h", **fields
    )


def ended(sdk, batch_id):
    def find():
        batch = sdk.batches.retrieve(batch_id)
        return batch.status in ENDINGS and batch

    return wait_until(find, "the batch has ended")


def wait_for_rows(sdk, batch_id, count):
    def has_them():
        batch = sdk.batches.retrieve(batch_id)
        assert batch.status != "failed", batch.errors
        return batch.request_counts.completed >= count

    wait_until(has_them, f"{count} rows are done")


def rows_in(sdk, file_id):
    return parse(sdk.files.content(file_id).text) if file_id else []


def ids_in(sdk, file_id):
    return [row["custom_id"] for row in rows_in(sdk, file_id)]
