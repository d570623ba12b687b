"""What a manifest records comes back, under the lowest format version that can hold it."""

import datetime
import json
import math
import zoneinfo
from unittest import mock

import dateutil.tz
import pytest

from fmesh import CheckpointDamaged, CheckpointError, PerRank, Series, load, save, save_async
from fmesh._formats.native import manifest

from harness import bound_run, message_of

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
BEFORE_THE_CHANGE = datetime.datetime(2024, 3, 28, 12, tzinfo=BERLIN)


def body_of(path):
    return json.loads((path / "fmesh-manifest.json").read_text())


def rewrite(path, old, new):
    body = json.loads(json.dumps(body_of(path)).replace(old, new))
    del body["checksum"]
    (path / "fmesh-manifest.json").write_text(json.dumps(body | {"checksum": manifest._checksum(body)}))


@pytest.mark.parametrize(
    "moment",
    [
        BEFORE_THE_CHANGE,
        datetime.datetime(2024, 3, 31, 2, 30, tzinfo=BERLIN),  # The clocks skip this hour,
        datetime.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),  # and repeat this one.
    ],
    ids=str,
)
def test_a_datetime_keeps_its_zone(moment, tmp_path):
    save_async(tmp_path, moment).result()
    found, week = load(tmp_path), datetime.timedelta(weeks=1)
    assert repr(found) == repr(moment) and (found + week).timestamp() == (moment + week).timestamp()


def test_only_a_checkpoint_with_a_zone_has_version_3(tmp_path):
    fixed = BEFORE_THE_CHANGE.astimezone(datetime.UTC)
    for tree, version in [
        ({"zoned": ["zoned", fixed], "own": PerRank(fixed)}, 2),
        ({BEFORE_THE_CHANGE: 1}, 3),
        ({(1, BEFORE_THE_CHANGE)}, 3),
        (PerRank([BEFORE_THE_CHANGE]), 3),
    ]:
        save(tmp_path, tree, overwrite=True)
        assert body_of(tmp_path)["version"] == version


def test_a_zone_without_a_name_is_refused_unless_its_offset_is_fixed(tmp_path):
    rules = dateutil.tz.tzstr("CET-1CEST,M3.5.0,M10.5.0/3")
    text = message_of(CheckpointError, save, tmp_path, {"due": BEFORE_THE_CHANGE.replace(tzinfo=rules)})
    assert "cannot save 'due'" in text and "zoneinfo.ZoneInfo" in text
    save(tmp_path, fixed := BEFORE_THE_CHANGE.replace(tzinfo=dateutil.tz.tzoffset(None, 3600)))
    assert load(tmp_path).isoformat() == fixed.isoformat()


def test_new_rules_keep_the_instant_and_an_unknown_zone_is_no_damage(tmp_path):
    save(tmp_path, BEFORE_THE_CHANGE)
    rewrite(tmp_path, "Europe/Berlin", "Asia/Tokyo")
    assert load(tmp_path) == BEFORE_THE_CHANGE and load(tmp_path).hour == 20
    rewrite(tmp_path, "Asia/Tokyo", "Asia/Nowhere")
    with pytest.raises(CheckpointError, match="'Asia/Nowhere'.*tzdata") as caught:
        load(tmp_path)
    assert not isinstance(caught.value, CheckpointDamaged)


def test_any_metric_and_any_clock_come_back(tmp_path):
    metrics = {"$": 1.5, "": -math.inf, "tokens": 10**30}
    then = datetime.datetime(1969, 12, 31, 23, 59, tzinfo=datetime.UTC)

    def job(backend):
        with mock.patch("time.time_ns", return_value=-60 * 10**9):
            Series(tmp_path).save(1, {"step": 1}, backend, metrics=metrics)
        return Series(tmp_path).latest(backend)

    found = bound_run(2, job)
    assert body_of(tmp_path / "step-1")["version"] == 3
    rewrite(tmp_path / "step-1", '"version": 3', '"version": 2')  # As an earlier release wrote such a step.
    for saved in [*found, Series(tmp_path).latest()]:
        assert (saved.metrics, saved.time, saved.damaged) == (metrics, then, False)
    assert load(tmp_path / "step-1") == {"step": 1}
