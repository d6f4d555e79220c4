"""Content codings: which ones meter can read, and inflating them within limits."""

import zlib

from meter.wire.reader import Unreadable

READABLE_CODINGS = frozenset({"gzip", "x-gzip", "deflate", "identity"})

# Real replies shrink 20-fold at best; the allowance covers small ones that repeat themselves.
FREE_BYTES = 32 * 2**20
MAX_RATIO = 100

_GZIP_START = b"\x1f"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Inflater:
    __slots__ = ("_allowance", "_ratio", "_zlib")

    def __init__(self, coding: str, free_bytes: int = FREE_BYTES, ratio: int = MAX_RATIO) -> None:
        if coding not in READABLE_CODINGS:
            raise Unreadable(f"cannot read the content encoding {coding!r}")
        self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._allowance = free_bytes
        self._ratio = ratio

    def inflate(self, chunk: bytes) -> bytes:
        self._allowance += self._ratio * len(chunk)
        plain = self._inflate_member(chunk)
        if not self._zlib.unused_data:
            return plain
        members = [plain]
        # Another member may follow. Anything else is padding, which clients pass over too.
        while (rest := self._zlib.unused_data).startswith(_GZIP_START):
            self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)
            self._allowance -= len(rest) // 64  # Each member copies the rest, so countless empty ones must run out.
            members.append(self._inflate_member(rest))
        self._allowance -= len(rest)  # zlib keeps it.
        return b"".join(members)

    def _inflate_member(self, chunk: bytes) -> bytes:
        try:
            plain = self._zlib.decompress(chunk, max(self._allowance, 0) + 1)
        except zlib.error as error:
            raise Unreadable("the compressed body is damaged") from error
        self._allowance -= len(plain)
        if self._allowance < 0:
            raise Unreadable("the compressed body inflates past the limit")
        return plain


def is_compressed(coding: str) -> bool:
    return coding not in ("", "identity")


def narrow_accept_encoding(offer: str) -> str:
    """The caller's offer, less the codings that would get a reply past the reader."""
    offered = offer.split(",")
    kept = [coding for coding in offered if coding.partition(";")[0].strip().lower() in READABLE_CODINGS]
    return offer if len(kept) == len(offered) else ",".join(kept).strip() or "identity"
