"""File plumbing that several packages share."""

import json
from typing import Any

from blockzoo.errors import BlockzooError


def parse_json_object(content: bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BlockzooError(f"{name} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(value, dict):
        raise BlockzooError(f"{name} must hold a JSON object. Mend it, or download it again.")
    return value
