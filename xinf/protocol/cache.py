"""Models that have been downloaded. The field names are Xinference's, where it has the field."""

from xinf.protocol.management import Reply


class CachedModel(Reply):
    model_name: str  # the family that lists this repository, or else its id
    model_version: str  # what deletes it
    model_hub: str
    model_id: str
    model_format: str
    quantization: str
    path: str
    size_bytes: int
    is_complete: bool  # if not, a launch goes on from what is there
    worker: str = ""


class CachedModelList(Reply):
    list: list[CachedModel]


class DeletablePaths(Reply):
    paths: list[str]


class DeletionResult(Reply):
    result: bool
