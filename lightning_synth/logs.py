"""Suppresses individual messages in another library's log."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_log_messages(logger: str, pattern: str) -> Iterator[None]:
    """Drop this logger's messages whose start matches `pattern`, as `warnings.filterwarnings` does for warnings."""

    def is_shown(record: logging.LogRecord) -> bool:
        return not re.match(pattern, record.getMessage())

    logging.getLogger(logger).addFilter(is_shown)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_shown)
