from tests.encoders import encoders  # noqa: F401
