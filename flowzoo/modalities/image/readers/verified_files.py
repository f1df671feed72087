"""Image files that are decoded on demand, and so must not change after they were hashed."""

import hashlib
from collections import deque
from functools import cached_property
from pathlib import Path

from flowzoo.modalities.image.readers.files import ImageFiles
from flowzoo.utils.files import hash_file, hash_values


class VerifiedImageFiles(ImageFiles):
    """Verifies each read of a file against the hash of its first read. A zip's members are verified by their CRCs."""

    def __init__(self, path: Path, captions: bool = False, min_bit_depth: int = 8) -> None:
        self.first_digests: dict[str, bytes] = {}
        super().__init__(path, captions, min_bit_depth)

    def read_bytes(self, name: str) -> bytes:
        content = super().read_bytes(name)
        if not self.archive:
            content_digest = hashlib.sha256(content).digest()
            if self.first_digests.setdefault(name, content_digest) != content_digest:
                raise OSError(f"{name} changed while this command was running. Run the command again.")
        return content

    @cached_property
    def digests(self) -> list[bytes]:
        """An identifier of each image's content. A zip's members need no decompression for it."""
        if self.archive:
            members = (self.members[name] for name in self.names)
            return [bytes.fromhex(hash_values(member.filename, member.CRC, member.file_size)) for member in members]
        unhashed_indices = [index for index, name in enumerate(self.names) if name not in self.first_digests]
        deque(self.map_files(len, "Hashing images", unhashed_indices), maxlen=0)
        return [self.first_digests[name] for name in self.names]

    @cached_property
    def content_key(self) -> str:
        return hash_file(self.path) if self.archive else hash_values([key.hex() for key in self.digests])
