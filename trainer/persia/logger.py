"""Loggers for users' scripts."""

import logging
from typing import Any

DEFAULT_LOGGER_NAME = "log"
_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(filename)s:%(lineno)d %(message)s")
_default: logging.Logger | None = None


class levelFilter(logging.Filter):
    """Passes only the records strictly above `level`."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self.level = level

    def filter(self, record: logging.LogRecord) -> bool:
        return self.level < record.levelno


def setLogger(
    name: str,
    log_level: int = logging.DEBUG,
    log_filename: str = "train.log",
    enable_file_logger: bool = False,
    err_redirect_filepath: str = "error.log",
    enable_err_redirect: bool = False,
    err_redirect_level: int = logging.INFO,
) -> logging.Logger:
    """Makes a logger write to stderr and, on request, to files, and returns it.

    Args:
        name: The logger's name.
        log_level: The lowest level to log.
        log_filename: The file for all records.
        enable_file_logger: Whether to write that file.
        err_redirect_filepath: The file for the records above `err_redirect_level`.
        enable_err_redirect: Whether to write that file.
        err_redirect_level: The highest level that is left out of it.
    """
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if enable_file_logger:
        handlers.append(logging.FileHandler(log_filename))
    if enable_err_redirect:
        handlers.append(logging.FileHandler(err_redirect_filepath))
        handlers[-1].addFilter(levelFilter(err_redirect_level))
    logger = get_logger(name)
    logger.setLevel(log_level)
    for handler in handlers:
        handler.setFormatter(_FORMAT)
        logger.addHandler(handler)
    return logger


def get_logger(name: str) -> logging.Logger:
    """Returns the logger with this name, without setting it up."""
    return logging.getLogger(name)


def get_default_logger(name: str | None = None, **kwargs: Any) -> logging.Logger:
    """Returns the process's default logger. The first call sets it up, with the options of `setLogger`."""
    global _default
    _default = _default or setLogger(name or DEFAULT_LOGGER_NAME, **kwargs)
    return _default
