"""A config as it may be written to a file that will be shared."""

import dataclasses
import re
from typing import Any

from tt_ext.config.schema import Config

REMOVED = "<removed>"

_SECRET_KEY = re.compile(
    r"(^|[_-])(token|(api|access|private|secret)?_?key|secret|passw(or)?d|credentials?|auth(orization)?|cookie)$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"\b(hf_|sk-|ghp_|wandb_v1_)[\w-]{20,}"  # well-known tokens
    r"|(?<=://)[^/\s@]+(?=@)"  # user:password in a URL
    r"|(?<=[?&])[\w-]*(token|key|sig|signature|credential)=[^&\s]+",
    re.IGNORECASE,
)


def without_secrets(config: Config) -> dict[str, Any]:
    return scrub(dataclasses.asdict(config))


def scrub(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: REMOVED if isinstance(inner, str | dict) and _SECRET_KEY.search(str(key)) else scrub(inner)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [scrub(inner) for inner in value]
    return _SECRET_TEXT.sub(REMOVED, value) if isinstance(value, str) else value
