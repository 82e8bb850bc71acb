"""Run tables of rows in turn, and save the report after each row.

They run in a child process. A bad kernel crashes its process or leaves CUDA unusable in it, so the table after a
failure gets a new child. A child can also be stopped in the middle of a row, when the time is up.
"""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from trtfuse.errors import one_line
from trtfuse.files import json_bytes, write_bytes

OURS = "trtfuse"
Row = dict[str, Any]  # a check has "faults", and a race has "microseconds", "failed", "ratio" and "target"


class Table(NamedTuple):
    title: str
    rows: Callable[[], Iterable[Row]]  # it is pickled


class _Unfinished(Exception):
    """A table ended early, for the reason given."""


def run_tables(tables: Mapping[str, Table], header: Row, output: Path, seconds: float, is_timed: bool) -> list[str]:
    """Returns what went wrong. The report has that too, and the tables that are not finished."""
    problems: list[str] = []
    report = header | {"problems": problems, "unfinished": list(tables)}
    write_bytes(output, json_bytes(report))
    child = _Child(time.monotonic() + seconds)
    try:
        for key, table in tables.items():
            print(table.title, flush=True)
            rows = report[key] = []
            try:
                for row in child.rows(table):
                    print(_line(row), flush=True)
                    rows.append(row)
                    problems += [f"{row['case']}: {fault}" for fault in _faults(row, is_timed)]
                    write_bytes(output, json_bytes(report))
                report["unfinished"].remove(key)
            except _Unfinished as reason:
                print(f"  not finished: {reason}", flush=True)
                problems.append(f"table {key} is not finished: {reason}")
            write_bytes(output, json_bytes(report))
            if key in report["unfinished"] or any(row.get("failed") or row.get("faults") for row in rows):
                child.stop()
    finally:
        child.stop()
    return problems


def _faults(row: Row, is_timed: bool) -> list[str]:
    """A ratio below its target is a measurement, and no fault."""
    if "faults" in row:
        return row["faults"]
    if OURS in row["failed"]:
        return [row["failed"][OURS]]
    if is_timed and row["target"] and not row["ratio"]:
        return ["it has a target and no ratio, since no peer ran"]
    return []


def _line(row: Row) -> str:
    if "faults" in row:
        cosine = f", lowest token cosine {row['lowest_cosine']:.6f}" if row.get("lowest_cosine") else ""
        return f"  {row['case']:56} {'; '.join(row['faults']) or f'ok{cosine}'}"
    times = ", ".join(
        f"{name} {f'{value:.1f} us' if value else 'not timed'}" for name, value in row["microseconds"].items()
    )
    ratio, target = row["ratio"], row["target"]
    verdict = f"{ratio:.2f}x" if ratio else "-"
    verdict += f" ({'meets' if ratio >= target else 'misses'} {target})" if ratio and target else ""
    failures = "".join(f"\n      {name} failed: {reason}" for name, reason in row["failed"].items())
    return f"  {row['case']:56} {verdict:20} {times}{failures}"


class _Child:
    """It starts when it is first asked for a table, and again after `stop`."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._running: tuple[Any, Connection] | None = None

    def rows(self, table: Table) -> Iterator[Row]:
        if time.monotonic() >= self._deadline:
            raise _Unfinished("the time is up")
        process, pipe = self._running = self._running or _start()
        try:
            pipe.send(table)
            while pipe.poll(max(0, self._deadline - time.monotonic())):
                if (message := pipe.recv()) is None:
                    return
                if isinstance(message, _Unfinished):
                    raise message
                yield message
        except (EOFError, OSError):
            process.join(5)
            raise _Unfinished(f"its process died with status {process.exitcode}") from None
        raise _Unfinished("the time is up")

    def stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()


def _start() -> tuple[Any, Connection]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    """The child's side. It answers a table with each of its rows, and then with None or with why it ended early."""
    while True:
        table = pipe.recv()
        try:
            for row in table.rows():
                pipe.send(row)
            pipe.send(None)
        except Exception as error:
            traceback.print_exc()
            pipe.send(_Unfinished(f"{type(error).__name__}: {one_line(error, 200)}"))
