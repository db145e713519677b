"""Turns the errors of each store's client library into those that ``Store`` promises."""

import contextlib
from collections.abc import Iterator


class MissingBucketError(OSError):
    """A bucket, container or share does not exist. No writer makes one, so it is no empty log."""


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn the errors of any client library into OSErrors."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


@contextlib.contextmanager
def as_bucket_errors(bucket: str) -> Iterator[None]:
    """Do what ``as_os_errors`` does, and tell a missing bucket from a missing file.

    It goes by the server's answer to the call. Asking for the bucket itself would take a permission
    that the readers and writers of its files need not have.
    """
    with as_os_errors():
        try:
            yield
        except Exception as error:
            original = error.__cause__ or error.__context__ or error
            if type(original).__name__ == "NoSuchBucket" or _is_missing_on_gcs(error, bucket):
                raise MissingBucketError(f"the bucket {bucket!r} does not exist") from error
            codes = (getattr(each, "error_code", None) for each in (error, original))
            if "ContainerNotFound" in codes:
                raise MissingBucketError(f"the container {bucket!r} does not exist") from error
            raise


def is_failed_precondition(error: OSError) -> bool:
    """Return whether S3 has answered 412, which s3fs may report as an invalid argument."""
    response = getattr(error.__cause__, "response", None)
    if not isinstance(response, dict):
        return False
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode") == 412


def _is_missing_on_gcs(error: Exception, bucket: str) -> bool:
    """gcsfs names the resource that was not found. Listings and uploads go to this one."""
    return isinstance(error, FileNotFoundError) and str(error).endswith(f"b/{bucket}/o")
