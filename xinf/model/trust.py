"""Whether a model's own Python files may run here. The operator decides, not the caller."""

from xinf import settings
from xinf.errors import InvalidRequestError
from xinf.model.backends import Backend


def check_remote_code(backend: Backend) -> None:
    """Asked at the launch, and again at each load: on another host, or after a restart."""
    if backend.trust_remote_code and not settings.allows_remote_code():
        raise InvalidRequestError(
            "trust_remote_code would run the model's own Python files, and this server does not "
            "allow that. Its operator can, by starting the server and its workers with "
            "XINF_ALLOW_REMOTE_CODE=1.",
            param="trust_remote_code",
            code="remote_code_not_allowed",
        )
