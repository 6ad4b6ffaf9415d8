"""Content fingerprints and random tokens, which name stored files."""

import hashlib
import json
import secrets
from typing import Any


def compute_fingerprint(*content: Any) -> str:
    """Return 12 hexadecimal digits of the SHA-256 of `content`, which must be JSON-serializable."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def generate_token() -> str:
    return secrets.token_hex(6)
