"""The stored model: metadata, serialization, card and sampling."""
