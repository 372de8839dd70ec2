import random

from orchestrator.daemon.queries import escape_codes


def test_numpy_removes_the_same_bytes_as_the_regular_expression(monkeypatch):
    monkeypatch.setattr(escape_codes, "_MIN_NUMPY_BYTES", 0)
    monkeypatch.setattr(escape_codes, "_CHUNK_BYTES", 16)
    fragments = [b"\x1b", b"\x1b[", b"\x1b[0m", b"1" * 70, *(bytes([byte]) for byte in b"[/0;?@m~\x7f\xff\n")]
    generator = random.Random(0)
    for count in range(500):
        data = b"".join(generator.choices(fragments, k=count % 30))
        assert escape_codes.strip_escape_codes(data) == escape_codes.ESCAPE_CODE.sub(b"", data), data
