"""Counts as people write them, such as 3B, 2,000,000 or 2e6."""

import re
from decimal import Decimal

MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def parse_count(text: str) -> Decimal | None:
    """None if it is no number, or an unclear one. The result may have a fraction."""
    found = re.fullmatch(
        r"(\d{1,3}(?:[,_]\d{3})+|\d*\.?\d+(?:e[-+]?\d\d?)?) ?([kmbt]?)", text.strip().lower()
    )
    # Where a comma marks decimals, 1,500B is 1.5B.
    if found is None or ("," in found[1] and found[2] in ("b", "t")):
        return None
    return Decimal(found[1].replace(",", "")) * MULTIPLES[found[2]]
