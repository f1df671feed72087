"""Matching of the file names that metadata and label files list."""

import posixpath
import unicodedata

from flowzoo.utils.console import escape_surrogates


def normalize_file_name(name: str) -> str:
    """Return a POSIX path in NFC. Bytes that are not UTF-8 are escaped, as in the label files that flowzoo writes."""
    return unicodedata.normalize("NFC", posixpath.normpath(escape_surrogates(name).replace("\\", "/")))
