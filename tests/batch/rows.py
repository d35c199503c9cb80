"""Writing inputs, and reading what a job has left."""

import json
from contextlib import suppress
from pathlib import Path

SAMPLES = Path(__file__).with_name("samples")  # stored formats. Add to them, and never edit them
CHAT = "/v1/chat/completions"


def talk(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def request(custom_id, url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, rows):
    path.write_text(jsonl(rows), encoding="utf-8")
    return path


def parse(text):
    return [json.loads(line) for line in text.splitlines()]


def read(path):
    return parse(path.read_text(encoding="utf-8"))


def journalled(path):
    """The whole lines of a journal that may be torn, or missing."""
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[1:-1]]
    return []


def journal_of(out):
    return out.with_name(f"{out.name}.journal")


def replies(path):
    return [row["messages"][-1]["content"] for row in read(path)]
