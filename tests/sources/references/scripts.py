"""A line in each of many scripts, and runs with no space in them, for comparing tokenizers."""

import random

SCRIPTS = {
    "Latin": "Zażółć gęślą jaźń; İstanbul'da Größe, œuvre, Việt Nam đẹp lắm.",
    "decomposed": "Cafe\u0301 Vie\u0323\u0302t \u1112\u1161\u11ab",
    "Greek": "ΟΔΟΣ: Γειά σου, κόσμε! ᾠδὴ",
    "Cyrillic": "Привет, мир! Їжак, ёлка, Йошкар-Ола.",
    "Armenian": "Բարեւ, աշխարհ։",
    "Georgian": "გამარჯობა, მსოფლიო!",
    "Hebrew": "שָׁלוֹם עולם",
    "Arabic": "مَرْحَبًا بالعالم، ١٢٣ ﷲ",
    "Persian": "می\u200cخواهم ۴۵۶",
    "Syriac": "ܫܠܡܐ ܥܠܡܐ",
    "Thaana": "ދިވެހިރާއްޖެ",
    "Devanagari": "नमस्ते दुनिया, क़लम किताब १२३",
    "Bengali": "ওহে বিশ্ব, বাংলা ভাষা কোথায়",
    "Gurmukhi": "ਸਤਿ ਸ੍ਰੀ ਅਕਾਲ ਦੁਨੀਆ",
    "Gujarati": "નમસ્તે દુનિયા",
    "Odia": "ନମସ୍କାର ବିଶ୍ୱ",
    "Tamil": "வணக்கம் உலகம், கொடு",
    "Telugu": "నమస్కారం ప్రపంచం",
    "Kannada": "ನಮಸ್ಕಾರ ಜಗತ್ತು",
    "Malayalam": "നമസ്കാരം ലോകമേ",
    "Sinhala": "ආයුබෝවන් ශ්\u200dරී ලංකා",
    "Thai": "สวัสดีชาวโลก น้ำ ๑๒๓",
    "Lao": "ສະບາຍດີຊາວໂລກ",
    "Tibetan": "བཀྲ་ཤིས་བདེ་ལེགས།",
    "Myanmar": "မင်္ဂလာပါ ကမ္ဘာ",
    "Khmer": "សួស្តីពិភពលោក",
    "Mongolian": "ᠰᠠᠶᠢᠨ ᠪᠠᠶᠢᠨ\u180eᠠ",
    "Ethiopic": "ሰላም ዓለም።",
    "Cherokee": "ᎣᏏᏲ ᎡᎶᎯ",
    "Inuktitut": "ᐃᓄᒃᑎᑐᑦ",
    "Tifinagh": "ⴰⵣⵓⵍ ⴰⵎⴰⴹⴰⵍ",
    "Hangul": "안녕하세요, 세계! ㅋㅋ",
    "Han": "你好，世界。𠮷野家 豈",
    "Kana": "こんにちは、ガイドブック。ｶﾞｲﾄﾞ　ＡＢＣ",
    "symbols": "👩\u200d👩\u200d👧 🇵🇱 ❤\ufe0f ½ ™ ﬁ x² €5\u00a0a\u00adb",
}


def _mixed(alphabet):
    return "".join(random.Random(0).choices(alphabet, k=5000))


LONG_RUNS = {
    "letters": _mixed("etaoinshrdlu"),
    "one letter": "Say " + "a" * 5001 + "h!",
    "digits": "x" + _mixed("0123456789"),
    "base64": _mixed("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"),
    "Han": _mixed("的一是不了人我在有他这中大来上国个到说们"),
    "Thai": "สวัสดีชาวโลกน้ำ" * 333,
    "JSON": '{"key":[1,22,"three"],"it\'s":null},' * 150,
    "dashes": "a" + "-" * 5001 + "b",
    "spaces": "a" + " " * 5001 + "b",
    "lines": "a" + "\n" * 5001 + "b",
}
