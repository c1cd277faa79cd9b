"""Patterns for the strings that pydantic reads as values. JSON Schema's formats are looser."""

KEYWORD = "x-pyllama-patterns"
"""A list of patterns that all hold. The model is held to them, but not shown them."""

_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_IPV6 = "|".join(
    [f"{_GROUP}(:{_GROUP}){{7}}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
    + [f"({_GROUP}:){{{n}}}:({_GROUP}(:{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)]
)
_IPV4_RANGE = f"{_IPV4}(/([12]?[0-9]|3[0-2]))?"
_IPV6_RANGE = f"({_IPV6})(/([1-9]?[0-9]|1[01][0-9]|12[0-8]))?"
_COUNT = "[0-9]{1,5}"
_SPAN = (
    rf"({_COUNT}H({_COUNT}M)?|{_COUNT}M)({_COUNT}(\.[0-9]{{1,6}})?S)?|{_COUNT}(\.[0-9]{{1,6}})?S"
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?"
HOST_NAME = rf"({_LABEL}\.){{0,5}}[a-zA-Z]({_LABEL})?"
_HOST = rf"{HOST_NAME}|{_IPV4}|\[({_IPV6})\]"
_PORT = "[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
_IN_URL = "[a-zA-Z0-9._~%!$&'()*+;=-]"

WHOLE = "(0|[1-9][0-9]*)"
NUMBER = rf"-?{WHOLE}(\.[0-9]+)?"
DATE = f"{_YEAR}-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29"
CLOCK = f"{_MINUTE}:[0-5][0-9]"
FINE_CLOCK = rf"{CLOCK}(\.[0-9]{{1,6}})?"
ZONE = f"(Z|[+-]{_MINUTE})"

BY_FORMAT = {
    "date": DATE,
    "duration": f"-?P({_COUNT}W|({_COUNT}Y)?({_COUNT}M)?({_COUNT}D)?T({_SPAN})|{_COUNT}[YMD])",
    "fraction": f"{NUMBER}|-?{WHOLE}/[1-9][0-9]*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(["ipv4interface", "ipv4network"], _IPV4_RANGE),
    **dict.fromkeys(["ipv6interface", "ipv6network"], _IPV6_RANGE),
    **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], f"{_IPV4_RANGE}|{_IPV6_RANGE}"),
    **{
        name: f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"
        for name, digit in [("base64", "[A-Za-z0-9+/]"), ("base64url", "[A-Za-z0-9_-]")]
    },
    **{
        f"uuid{version}": "[0-9a-f]{8}-[0-9a-f]{4}-"
        + (f"{version}[0-9a-f]{{3}}-[89ab]" if version else "[0-9a-f]{4}-[0-9a-f]")
        + "[0-9a-f]{3}-[0-9a-f]{12}"
        for version in ("", *"1345678")
    },
}


def url(schemes: list[str] | None) -> str:
    if schemes == ["file"]:
        return f"file:///({_IN_URL}|/)*"
    scheme = "|".join(name.replace("+", r"\+") for name in schemes or ()) or "[a-z][a-z0-9]{0,15}"
    user = f"{_IN_URL}{{1,64}}(:{_IN_URL}{{0,128}})?@"
    located = rf"({scheme})://({user})?({_HOST})(:({_PORT}))?([/?#]({_IN_URL}|[/?#:@,\[\]])*)?"
    return (
        located
        if schemes
        else f"{located}|(mailto|urn|tel|data):({_IN_URL}|[:@,])({_IN_URL}|[:@,/])*"
    )


def decimal(digits: int | None, places: int | None) -> str:
    def of(whole: int | None, most_places: int | None) -> str:
        more = "*" if whole is None else f"{{0,{max(whole - 1, 0)}}}"
        fraction = "+" if most_places is None else f"{{1,{most_places}}}"
        if whole == 0:
            return rf"-?0\.[0-9]{fraction}"
        return f"-?(0|[1-9][0-9]{more})" + ("" if most_places == 0 else rf"(\.[0-9]{fraction})?")

    if digits is None or places is not None:
        return of(None if digits is None else digits - (places or 0), places)
    return "|".join(of(digits - n, n) for n in range(digits + 1))


def on_or_beyond(text: str, *, later: bool) -> str:
    """Dates and times sort as their text does."""
    others = []
    for index, digit in enumerate(text):
        if digit.isdigit() and digit != "09"[later]:
            beyond = f"[{int(digit) + 1}-9]" if later else f"[0-{int(digit) - 1}]"
            others.append(text[:index] + beyond)
    return f"({'|'.join([text, *others])}).*"
