"""The errors and the warning of rowdelta. A message names the table, file or argument at fault."""


class RowDeltaError(Exception):
    """Base class of rowdelta's errors."""


class InstallError(RowDeltaError, ImportError):
    """A dependency is missing or mismatched. The message says how to repair it."""


class ArgumentError(RowDeltaError, ValueError):
    """An argument or a request is not acceptable."""


class TrackingError(RowDeltaError):
    """The model, its sharding or its optimizer cannot be tracked as asked."""


class ExportError(RowDeltaError):
    """The model cannot be exported, compiled or rebuilt."""


class FormatError(RowDeltaError):
    """A file is missing, damaged, or not one that rowdelta wrote."""


class VersionError(FormatError):
    """A file was written in a newer format than this release reads."""


class DeltaError(RowDeltaError):
    """A delta does not fit the target. The target is unchanged."""


class PositionError(DeltaError):
    """A delta does not follow the position that the target is at."""


class AuditError(RowDeltaError):
    """A replica cannot be compared with the log's digests. The message says why."""


class StreamError(RowDeltaError):
    """Rows could not be delivered to a sink, or a log could not be reached."""


class FencedError(StreamError):
    """Another writer or a rollback has taken over the log, or this model would undo a rollback."""


class RetryRequestError(StreamError):
    """A row store had moved past a ``pinned()`` block. The replica has caught up: run it again."""

    state: object = None  # of the replica, when the request failed


class RowDeltaWarning(UserWarning):
    """Results stay correct, but cost more or cover less than one would expect."""
