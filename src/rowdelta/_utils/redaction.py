"""Keeps the passwords and signatures in a URL out of messages, exceptions and files."""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator

from rowdelta import errors

_MASK = "***"

_SECRET_PARTS = (
    # A password may hold any character unescaped, so it runs up to the last "@".
    re.compile(r"://[^/:]*:(?!:)(?P<secret>.*)@"),
    # Over HTTP, a user name without a password is a token. In abfs:// it names a container.
    re.compile(r"https?://(?P<secret>[^/:]+)@"),
    # Redis' own tools take a lone name for the password.
    re.compile(r"(?:rediss?|valkeys?|unix)://(?P<secret>.*)@"),
    re.compile(r"://[^?]*\?(?P<secret>.*=.*)"),  # a signed query
)
# The same parts in a client library's message, which may have normalized the URL.
_QUOTED_SECRETS = re.compile(r"(?<=://)\S*(?=@)|(?<=\?)\S*=[^\s'\"]*")


def redacted(url: str) -> str:
    """Mask the password and the query of a URL. A plain path is returned unchanged."""
    spans = sorted(match.span("secret") for p in _SECRET_PARTS if (match := p.search(url)))
    shown, end_of_last = "", 0
    for start, end in spans:  # an "@" in a query makes them overlap
        if start > end_of_last:
            shown += url[end_of_last:start] + _MASK
        end_of_last = max(end_of_last, end)
    return shown + url[end_of_last:]


@contextlib.contextmanager
def hiding_secrets_of(url: str) -> Iterator[None]:
    """Mask the URL's secrets in each OSError and RowDeltaError that the block raises.

    A client library quotes the URL in its errors, and keeps it in their attributes. So if the URL
    has a secret, the error is replaced with a new one that has no cause and no context.
    """
    try:
        yield
    except (OSError, errors.RowDeltaError) as error:
        secrets = _secrets_in(url)
        if not secrets:
            raise
        message = str(error)
        for secret in secrets:
            message = message.replace(secret, _MASK)
        replacement = _plain_class_of(error)(_QUOTED_SECRETS.sub(_MASK, message))
        try:
            raise replacement from None
        finally:
            replacement.__context__ = None


def _secrets_in(url: str) -> list[str]:
    """List each secret as it is written and as a client may escape it, the longest first."""
    forms = set()
    for pattern in _SECRET_PARTS:
        if match := pattern.search(url):
            plain = urllib.parse.unquote(match["secret"])
            forms |= {match["secret"], plain, urllib.parse.quote(plain, safe="")}
    return sorted(forms - {""}, key=len, reverse=True)


def _plain_class_of(error: Exception) -> type[Exception]:
    """Find the error's nearest built-in or rowdelta class, which takes only a message."""
    return next(c for c in type(error).__mro__ if c.__module__ in ("builtins", errors.__name__))
