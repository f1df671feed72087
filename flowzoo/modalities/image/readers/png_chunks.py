"""Removal of PNG metadata that is too large for Pillow, which would reject the entire file."""

import struct
import zlib

from PIL.PngImagePlugin import MAX_TEXT_CHUNK

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
METADATA_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")


def is_oversized(chunk_type: bytes, payload: bytes) -> bool:
    """Return whether a metadata chunk exceeds `MAX_TEXT_CHUNK`, decompressing at most that many bytes."""
    if len(payload) >= MAX_TEXT_CHUNK:
        return True
    body = payload.partition(b"\0")[2]
    if chunk_type == b"tEXt" or (chunk_type == b"iTXt" and body[:1] == b"\0"):
        return False
    compressed = body[2:].split(b"\0", 2)[-1] if chunk_type == b"iTXt" else body[1:]
    try:
        return len(zlib.decompressobj().decompress(compressed, MAX_TEXT_CHUNK)) >= MAX_TEXT_CHUNK
    except zlib.error:
        return False


def strip_oversized_metadata(content: bytes) -> bytes:
    """Return `content` without oversized metadata chunks. Other formats are returned unchanged."""
    if not content.startswith(PNG_SIGNATURE):
        return content
    parts, part_start, offset = [], 0, len(PNG_SIGNATURE)
    while offset + 8 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        end = offset + 12 + length  # The length, the type and the CRC take 4 bytes each.
        if chunk_type in METADATA_CHUNK_TYPES and is_oversized(chunk_type, content[offset + 8 : end - 4]):
            parts.append(content[part_start:offset])
            part_start = end
        offset = end
    return b"".join([*parts, content[part_start:]])
