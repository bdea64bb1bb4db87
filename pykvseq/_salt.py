"""Checks a request's `cache_salt` for both Python servers, as the patched llama-server does."""

from __future__ import annotations

from pykvseq._errors import ArgumentError

_MAX_BYTES = 4096


def checked_salt(salt: object) -> str:
    """Return the field's value, where null stands for no salt, or raise ArgumentError."""
    if salt is None:
        return ""
    if not isinstance(salt, str):
        raise ArgumentError("Field 'cache_salt': must be a string")
    if "\0" in salt:
        raise ArgumentError("Field 'cache_salt': must not contain a zero byte")
    try:
        size = len(salt.encode())
    except UnicodeError:
        raise ArgumentError("Field 'cache_salt': is not valid Unicode") from None
    if size > _MAX_BYTES:
        raise ArgumentError(f"Field 'cache_salt': is longer than the limit of {_MAX_BYTES} bytes")
    return salt
