"""One log format for the server and its model processes, which share its stderr."""

import logging


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
    logging.getLogger("xinf").setLevel(logging.INFO)
