"""What rowdelta logs, whether or not its logger propagates."""

import contextlib
import logging


@contextlib.contextmanager
def logged():
    """Collect the messages from level INFO up, each behind the name of its level."""
    messages, logger = [], logging.getLogger("rowdelta")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(f"{record.levelname} {record.getMessage()}")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
