"""How `make gpu` runs its tables. It imports no PyTorch, so that each child starts at once."""

import json
import os
import time
from functools import partial

import pytest

from benchmarks.gpu.tables import OURS, Table, run_tables


def raced(case, ratio=3.0, target=2.2, **failed):
    return {"case": case, "microseconds": {OURS: 1.0}, "failed": failed, "ratio": ratio, "target": target}


def rows_of(*rows):
    for row in rows:
        yield row | {"process": os.getpid()}


def one_row_and_then(ending):
    yield raced("before the end")
    ending()


def saved_before_the_next_row(output):
    yield raced("first")
    while not json.loads(output.read_text()).get("table"):  # the time limit ends this if the row is never saved
        time.sleep(0.01)
    yield raced("second")


@pytest.fixture
def run(tmp_path):
    def run(seconds=60, is_timed=True, **tables):
        tables = {key: Table(key, rows) for key, rows in tables.items()}
        problems = run_tables(tables, {}, tmp_path / "gpu.json", seconds, is_timed)
        report = json.loads((tmp_path / "gpu.json").read_text())
        assert report["problems"] == problems
        return report

    return run


def test_each_row_is_saved_at_once(run, tmp_path):
    report = run(table=partial(saved_before_the_next_row, tmp_path / "gpu.json"))
    assert [row["case"] for row in report["table"]] == ["first", "second"]
    assert report["problems"] == report["unfinished"] == []


def test_a_table_that_raises_or_crashes_loses_no_row_and_no_later_table(run):
    report = run(
        raises=partial(one_row_and_then, partial(int, "x")),
        crashes=partial(one_row_and_then, partial(os._exit, 9)),
        later=partial(rows_of, raced("later")),
    )
    assert [len(report[key]) for key in ("raises", "crashes", "later")] == [1, 1, 1]
    assert report["unfinished"] == ["raises", "crashes"]
    assert "raises is not finished: ValueError" in report["problems"][0]
    assert "crashes is not finished: its process died with status 9" in report["problems"][1]


def test_the_table_after_a_failed_contender_gets_a_new_process(run):
    rows = raced("fine"), raced("a peer faults", peer="an illegal address"), raced("after it")
    report = run(**{row["case"]: partial(rows_of, row) for row in rows})
    first, second, third = (report[row["case"]][0]["process"] for row in rows)
    assert first == second != third
    assert report["problems"] == []


@pytest.mark.parametrize("is_timed", [True, False])
def test_what_fails_the_run(run, is_timed):
    rows = [raced("slow", ratio=0.5), raced("no target", None, None), raced("no ratio", None, peer="it broke")]
    rows += [raced("ours broke", None, None, **{OURS: "it broke"}), {"case": "wrong", "faults": ["it is off"]}]
    problems = run(is_timed=is_timed, table=partial(rows_of, *rows))["problems"]
    assert [problem.split(":")[0] for problem in problems] == ["no ratio"] * is_timed + ["ours broke", "wrong"]


def test_the_time_limit_stops_a_table_in_the_middle_of_a_row(run):
    report = run(seconds=0.2, hangs=partial(time.sleep, 3600), later=partial(rows_of, raced("later")))
    assert report["problems"] == [f"table {key} is not finished: the time is up" for key in ("hangs", "later")]
