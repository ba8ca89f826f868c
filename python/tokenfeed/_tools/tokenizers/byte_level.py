"""How byte-level vocabularies, such as GPT-2's, write each byte as a visible character."""

_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_OTHERS = [byte for byte in range(256) if byte not in _VISIBLE]

CHARACTERS = {b: chr(b) for b in _VISIBLE} | {b: chr(256 + i) for i, b in enumerate(_OTHERS)}
# The characters of the bytes that UTF-8 uses.
NEEDED = {CHARACTERS[byte] for byte in (*range(0xC0), *range(0xC2, 0xF5))}
