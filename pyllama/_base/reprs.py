"""The one form of an object's repr. None may wait for a lock, or fail once its object is closed."""


def described(owner: object, *facts: object) -> str:
    """Facts that are empty or None are left out."""
    stated = [*filter(None, facts), *(["closed"] if getattr(owner, "closed", False) else [])]
    return f"<{type(owner).__name__} {', '.join(map(str, stated))}>"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rounded(count: int) -> str:
    """To three digits, as in 135M and 8.03B."""
    near = float(f"{count:.3g}")
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if near >= size:
            return f"{near / size:g}{letter}"
    return str(count)
