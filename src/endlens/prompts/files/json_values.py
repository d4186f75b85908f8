"""JSON text to values, refusing what the json module would lose or crash on."""

import json
from collections import Counter
from typing import Any

from endlens.errors import InputError
from endlens.prompts.files.limits import too_deep
from endlens.text import shortened


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise KeyError(shortened(Counter(key for key, _ in pairs).most_common(1)[0][0]))
    return members


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def parse_json(text: str, place: str, *, whole_file: bool = False) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"{place}, line {error.lineno}" if whole_file else place
        raise InputError(
            f"{place}: this is not valid JSON ({error.msg}: character {error.colno}). "
            "Correct it or, for one plain prompt a line, use a .txt file."
        ) from None
    except KeyError as key:
        raise InputError(f"{place}: an object has the key {key.args[0]} twice. Keep one.") from None
    except RecursionError:
        raise too_deep(place) from None
    except ValueError:
        raise InputError(f"{place}: a number has too many digits. Put it in quotes.") from None


def is_json(text: str) -> bool:
    """Whether the syntax is JSON's. parse_json may still refuse the content."""
    try:
        json.loads(text)
    except (RecursionError, ValueError) as error:
        return not isinstance(error, json.JSONDecodeError)
    return True
