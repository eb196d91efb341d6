"""Errors that a user can fix. The command line prints them without a traceback and exits with status 2."""


class DragonError(Exception):
    """A mistake in what the user gave us. The message names the cause and the fix."""


class ConfigError(DragonError):
    """A setting is unknown, invalid, unsupported or at odds with another."""


class DataError(DragonError):
    """A corpus, an index or a tokenizer is missing, damaged or unfit for the job."""


class CheckpointError(DragonError):
    """A checkpoint, an export or a strategy file cannot be read or written, or does not fit."""
