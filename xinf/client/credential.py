"""The key that a client and its handles send."""

from xinf.errors import InvalidRequestError


class Credential:
    def __init__(self, key: str | None) -> None:
        self.replace(key)

    def replace(self, key: str | None) -> None:
        if key and not (key.isascii() and key.isprintable()):  # or an HTTP library would quote it
            raise InvalidRequestError("An API key is one line of ASCII.", param="api_key")
        self.key = (key or "").strip() or None

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}
