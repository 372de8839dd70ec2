"""Numbered lines and searches of logs, with blocks of a few bytes so that lines and secrets cross their edges."""

import re
from pathlib import Path

import pytest

from orchestrator.daemon.queries import log_lines, log_search, open_log, pattern_compiler
from orchestrator.daemon.queries.log_search import LogQuery
from orchestrator.model.errors import UsageError
from tests.support.daemon_harness import create_script_recipe

SECRET = "planted-s3cret-value"


class JobLog:
    def __init__(self, daemon, view):
        self.daemon, self.job, self.step, self.path = daemon, view.job, view.steps[0].name, Path(view.steps[0].log)

    async def read_lines(self, **options):
        return await self.daemon.read_log_lines(self.job, self.step, **options)

    async def find_lines(self, pattern, **options):
        """Return the (line, text) of every match, from all pages."""
        matches, cursor = [], None
        while True:
            query = LogQuery(pattern=pattern, names=[self.step], cursor=cursor, **{"is_regex": True} | options)
            page = await self.daemon.search_logs(self.job, query)
            matches += [(match.line, match.text) for match in page.matches]
            if not (cursor := page.next_cursor):
                return matches


@pytest.fixture
async def log(harness, monkeypatch):
    for module in (log_lines, log_search, open_log):
        monkeypatch.setattr(module, "BLOCK_BYTES", 128)
    monkeypatch.setattr(log_lines, "_WINDOW_BYTES", 32)
    monkeypatch.setattr(log_lines, "_SAMPLE_BYTES", 16)
    job = await harness.submit_job(create_script_recipe(), env={"HF_TOKEN": SECRET, "DB_PASSWORD": "ab12"})
    return JobLog(harness.daemon, await harness.wait_for_state(job, "succeeded"))


async def test_a_search_finds_the_lines_that_re_does(log):
    lines = [("", f"WARN {number}", f"é warn.{'x' * (number % 50)}")[number % 3] for number in range(1, 302)]
    log.path.write_text("\n".join(lines))
    for pattern in ("WARN", r"^WARN \d*7$", r"\d\s+é", "^$", "x*", r"é [^W]+x{40}$"):
        expected = [(number, line) for number, line in enumerate(lines, 1) if re.search(pattern, line)]
        assert await log.find_lines(pattern, limit=7) == expected, pattern
    assert len(await log.find_lines("WARN.", is_regex=False, ignore_case=True)) == 100

    log.path.write_bytes(b"\x1b[31mone\x1b[0m\r\n10%\r20% found\r30%\n\xff found\n" + b"y" * 1000 + b" found\n")
    assert await log.find_lines("one") == [(1, "one")]
    assert await log.find_lines(r"[$]|\$|^one$") == [(1, "one")]
    matches = await log.find_lines("found")
    assert matches[:2] == [(2, "20% found"), (3, "\ufffd found")] and matches[2][0] == 4


async def test_colour_codes_hide_no_match_and_reveal_no_secret(log):
    lines = [f"\x1b[33mWARN\x1b[0m \x1b[2mrouter\x1b[0m: {number}\r\n" for number in range(1, 41)]
    log.path.write_text("".join(lines) + "\x1b[3mDB_PASSWORD\x1b[0m\x1b[2m=\x1b[0mab12\n\x1b[0m")
    expected = [(number, f"WARN router: {number}") for number in range(1, 41)]
    for limit in (1, 3, 200):
        assert await log.find_lines("WARN router: ", limit=limit) == expected
    assert await log.find_lines("PASSWORD") == [(41, "DB_PASSWORD=****")]
    assert (await log.read_lines(line=41, count=1)).lines == ["DB_PASSWORD=****"]


async def test_a_search_of_coloured_lines_finds_those_that_re_does(log):
    lines = ["\x1b[2mINFO\x1b[0m \x1b[3mcode\x1b[0m\x1b[2m=\x1b[0m200"] * 70
    lines[5::10] = ["WA\x1b[1mRN", "\x1b[1mwarn\x1b[0m", "E\x1b[\x1b[1mRROR", "5\x1b[m03", "\x1b[1mé", "[a]", "\x1b[m"]
    log.path.write_text("\n".join(lines) + "\n")
    plain_lines = [re.sub("\x1b\\[\\d*m?", "", line) for line in lines]
    for pattern in ("WARN", "(?i)WARN", "(WARN|ERROR)$", "absent|é", "^(absent)?$", "absentx*|503", "[]ab]", "x{0,2}é"):
        expected = [(number, line) for number, line in enumerate(plain_lines, 1) if re.search(pattern, line)]
        assert expected and await log.find_lines(pattern) == expected, pattern
    assert await log.find_lines("Warn", is_regex=False, ignore_case=True) == [(6, "WARN"), (16, "warn")]


async def test_no_reader_reveals_a_secret_that_colour_codes_split(log):
    def format_log(short_secret, start, end):
        line = f"\x1b[3mDB_PASSWORD\x1b[0m\x1b[2m=\x1b[0m{short_secret} \x1b[38:5:9m{start}\x1b[m\x1b[K{end}\n"
        return "".join("z" * length + " " + line for length in range(20))

    log.path.write_text(format_log("ab12", SECRET[:4], SECRET[4:]))
    expected = format_log("****", "****", "*" * len(SECRET[4:]))
    size, blocks = await log.daemon.stream_log(log.job, log.step)
    assert (size, b"".join([block async for block in blocks]).decode()) == (len(expected), expected)
    chunks = [await log.daemon.read_log(log.job, log.step, offset=offset, limit=7) for offset in range(0, 210, 7)]
    assert "".join(chunk.text for chunk in chunks) == expected[:210]


async def test_a_search_reveals_nothing_about_a_secret(log):
    log.path.write_text("".join(f"{'z' * length} key {SECRET}\n" for length in range(100, 140)) + "DB_PASSWORD=ab12\n")
    for pattern in ("key p", "planted|value", "PASSWORD=a"):
        assert await log.find_lines(pattern) == []
    assert await log.find_lines("PASSWORD=[^a]") == [(41, "DB_PASSWORD=****")]


async def test_no_pattern_hangs_the_search(log, monkeypatch):
    log.path.write_text("a" * 100 + "!\n")
    assert await log.find_lines("^(a+)+$") == []
    with pytest.raises(UsageError, match="not valid"):
        await log.find_lines(r"(a)\1")
    monkeypatch.setattr(pattern_compiler, "_COMPILE_TIMEOUT_S", 0.001)
    with pytest.raises(UsageError, match="too complex"):
        await log.find_lines("(a.{200}b|c.{300}d){10}")
    monkeypatch.setattr(log_search, "_PAGE_TIMEOUT_S", -1)
    page = await log.daemon.search_logs(log.job, LogQuery(pattern="a"))
    assert page.next_cursor and not page.matches


async def test_lines_are_whole_and_numbered_also_after_the_file_is_replaced(log, monkeypatch):
    for prefix, count in (("first", 200), ("2nd", 400), ("3", 9)):
        lines = [f"{prefix} {number}" for number in range(1, count + 1)]
        log.path.write_text("".join(f"old\r\x1b[1m{line}\r\n" for line in lines))
        for number in range(1, count + 1):
            window = await log.read_lines(line=number, count=3)
            assert (window.first_line, window.lines) == (number, lines[number - 1 : number + 2])
            assert window.is_tail == (number + 2 >= count)
        for line in (None, count + 1, 2**53):
            window = await log.read_lines(line=line, count=3)
            assert (window.first_line, window.lines, window.is_tail) == (count - 2, lines[-3:], True)

    log.path.write_text("x" * 1000 + "\nlast")
    assert (await log.read_lines(line=1)).lines == ["x" * 128]
    monkeypatch.setattr(log_lines, "_MAX_COUNTING_S", 0)
    window = await log.read_lines()
    assert (window.first_line, window.lines) == (None, ["last"])
    log.path.write_text("")
    assert (await log.read_lines()).lines == []
