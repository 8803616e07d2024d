"""The split that inference chooses from the data."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from jagline.batches.planning import samples, splits
from jagline.batches.schema.contract import settled_contract
from jagline.batches.schema.fit import fit
from jagline.batches.sources.opening import open_source
from jagline.configs import load_config
from jagline.trainer.runs.inputs import open_rows

DAY = 86_400
START = 1_700_000_000


def noisy(count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    ids = {name: [f"{name}{n}" for n in rng.integers(0, 1500, count)] for name in ("user", "item")}
    return pa.table({**ids, "x": x, "y": (x + rng.logistic(size=count) > 0).astype(int)})


def with_columns(rows, **columns):
    return pa.table({name: rows[name] for name in rows.column_names} | columns)


def stamps(seconds):
    return pa.array(START + np.asarray(seconds, np.int64), pa.timestamp("s"))


def validating(source, data):
    selection = splits.split(source, data)[1]
    chunks = splits.readable_chunks(source, source.schema.names, False)
    return np.concatenate([selection.mask(first, chunk) for first, chunk in chunks])


def chosen(rows, *keys):
    """The resolved `data` section, and which rows validate."""
    config = load_config(None, ["data.label=y", *keys])
    source = open_rows(rows, config)
    fitted = fit(source, config)
    assert any(note.startswith("Validation rows are split off") for note in fitted.notes)
    return fitted.config.data, validating(source, fitted.config.data)


@pytest.mark.parametrize("differing", ["nothing", "row ID", "text ID", "time"])
@pytest.mark.parametrize("sampled", [False, True])
def test_copies_stay_on_one_side(differing, sampled, monkeypatch):
    if sampled:  # no sample then holds both a row and its copy
        monkeypatch.setattr(samples, "_MOST_ROWS", 1000)
    extra = {
        "nothing": {},
        "row ID": {"n": np.arange(6000)},
        "text ID": {"event": [f"e{n}" for n in range(6000)]},
        "time": {"at": stamps(np.arange(6000) * 60)},
    }[differing]
    data, held_out = chosen(with_columns(pa.concat_tables([noisy(3000)] * 2), **extra))
    assert data.split == ("time" if differing == "time" else "content")
    assert (held_out[:3000] == held_out[3000:]).all() and held_out.sum() == 600


def test_a_pair_that_meets_again_later_is_no_copy(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_ROWS", 1000)
    rng = np.random.default_rng(0)
    user, item = rng.integers(0, 200, (2, 20_000))
    rows = pa.table({"user": user, "item": item, "at": stamps(np.arange(20_000)), "y": rng.integers(0, 2, 20_000)})
    assert np.flatnonzero(chosen(rows)[1]).tolist() == list(range(18_000, 20_000))


def test_a_doubled_table_is_found_among_rows_that_are_also_equal_by_chance():
    rng = np.random.default_rng(0)
    rows = pa.table({"a": rng.integers(0, 70, 3000), "b": rng.integers(0, 70, 3000), "y": rng.integers(0, 2, 3000)})
    assert chosen(rows)[0].split == "random"
    _, held_out = chosen(pa.concat_tables([rows, rows]))
    assert (held_out[:3000] == held_out[3000:]).all()


@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_few_small_categories_are_on_both_sides(noise):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 4, (2, 5000))
    _, held_out = chosen(pa.table({"a": a, "b": b, "y": (a > b) ^ (rng.random(5000) < noise)}))
    assert held_out.sum() == 500 and len(set((4 * a + b)[held_out])) == len(set((4 * a + b)[~held_out])) == 16


def test_a_row_keeps_its_side_as_the_table_grows_and_is_reordered(monkeypatch):
    rows = noisy(8000)
    order = np.random.default_rng(0).permutation(8000)
    assert (chosen(rows)[1][order] == chosen(rows.take(order))[1]).all()
    assert (chosen(rows)[1][:4000] != chosen(rows[:4000])[1]).mean() < 0.01
    monkeypatch.setattr(splits, "_EXACT_COUNT_ROWS", 0)
    held_out = chosen(rows)[1]
    assert (held_out[:4000] == chosen(rows[:4000])[1]).all() and 700 < held_out.sum() < 900


@pytest.mark.parametrize("form", ["timestamp", "milliseconds", "text", "days", "ignored", "named"])
def test_rows_with_an_event_time_validate_on_the_newest(form):
    seconds = np.random.default_rng(0).integers(0, 30 * DAY, 3000)
    seconds = seconds // DAY * DAY if form == "days" else seconds
    name, times, keys = {
        "milliseconds": ("event_ts", (START + seconds) * 1000, []),
        "text": ("clicked_on", stamps(seconds).cast(pa.string()), []),
        "ignored": ("at", stamps(seconds).cast(pa.string()), ["data.ignore=at"]),
        "named": ("tick", seconds, ["data.time=tick"]),
    }.get(form, ("shown", stamps(seconds), []))
    born = stamps(-np.random.default_rng(1).integers(7000, 25_000, 3000) * DAY)
    data, held_out = chosen(with_columns(noisy(3000), **{"d": born, name: times}), *keys)
    assert (data.split, data.time) == ("time", name)
    assert seconds[~held_out].max() < seconds[held_out].min() and 200 < held_out.sum() <= 300


def test_a_resolved_config_cuts_newer_rows_anew_and_leaves_out_what_an_earlier_model_has_seen():
    def rows(first_day):
        return open_source(with_columns(noisy(4000), at=stamps(first_day * DAY + np.arange(4000) * 600)))

    config = fit(rows(0), load_config(None, ["data.label=y"]), trained_until=START + 3749 * 600).config
    assert validating(rows(0), config.data).sum() == 250
    assert fit(rows(0), config).config == config
    assert validating(rows(90), fit(rows(90), config).config.data).sum() == 400


def test_other_times_are_no_event_time():
    rng = np.random.default_rng(0)
    user = rng.integers(0, 500, 3000)
    recent = stamps(rng.integers(0, 900, 3000) * DAY)
    for name, times in {
        "birth_date": recent,
        "d": stamps(-rng.integers(7000, 25_000, 3000) * DAY),
        "created_at": stamps(rng.integers(0, 900, 500)[user] * DAY),
        "paid_at": pa.array(recent.to_numpy(), mask=rng.random(3000) < 0.5),
        "date": stamps(np.zeros(3000)),
        "time": rng.integers(0, 900, 3000),
    }.items():
        assert chosen(with_columns(noisy(3000), user=user, **{name: times}))[0].split == "content", name


@pytest.mark.parametrize("name", ["session_id", "k"])
@pytest.mark.parametrize("form", ["together", "shuffled", "amounts", "timed"])
def test_rows_of_one_session_stay_together(name, form):
    rng = np.random.default_rng(0)
    session = np.repeat(np.arange(500), 6) if form == "together" else rng.permutation(3000) // 6
    label = rng.normal(size=500)[session]
    columns = {name: session, "y": label if form == "amounts" else label > 0}
    if form == "timed":
        columns["at"] = stamps(session * 600 + rng.integers(0, 30_000, 3000))
    data, held_out = chosen(with_columns(noisy(3000), **columns))
    assert (data.split, data.split_by) == ("time" if form == "timed" else "group", [name])
    assert held_out.sum() == 300 and not set(session[held_out]) & set(session[~held_out])


def test_a_column_that_predicts_well_is_no_session():
    rng = np.random.default_rng(0)
    code = rng.integers(0, 400, 4000)
    for name, label in {
        "k": rng.normal(0, 2, 400)[code] + rng.logistic(size=4000) > 0,
        "item": rng.normal(size=400)[code] > 0,
        "amount": code > 200,
    }.items():
        assert chosen(with_columns(noisy(4000), **{name: code, "y": label}))[0].split == "content", name


def test_the_groups_of_metrics_stay_whole_unless_they_are_users():
    rows = with_columns(noisy(3000), page=np.arange(3000) // 10)
    _, held_out = chosen(rows, "data.group=page", "data.ignore=page")
    assert set(held_out.reshape(300, 10).sum(1)) == {0, 10}
    assert chosen(rows, "data.group=user")[0].split == "content"
    assert chosen(rows, "data.group=user", "train.monitor=ndcg@5")[0].split_by == ["user"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_stored_config_gives_the_same_split(suffix, tmp_path):
    rows = with_columns(noisy(2000), tags=[f"a{n % 7}|b{n % 5}" for n in range(2000)], zip=["007", "NA"] * 1000)
    path = tmp_path / f"rows.{suffix}"
    (pa.csv.write_csv if suffix == "csv" else pq.write_table)(rows, path)
    config = load_config(None, ["data.label=y"])
    source = open_rows(str(path), config)
    fitted = fit(source, config)
    data = fitted.config.data.replace(contract=settled_contract(source, fitted.config, fitted.statistics))
    again = open_rows(str(path), fitted.config.replace(data=data), trained_on=True)
    assert (validating(source, data) == validating(again, data)).all()


def test_a_label_that_only_the_validation_rows_have_is_not_refused():
    rows = noisy(600)
    place = int(chosen(rows)[1].argmax())
    genres = ["folk" if n == place else ("rock", "jazz")[n % 2] for n in range(600)]
    config = load_config({"tasks": {"y": {"type": "multiclass"}}})
    assert fit(open_source(with_columns(rows, y=genres)), config).config.tasks["y"].classes == ["folk", "jazz", "rock"]
    amounts = np.where(np.arange(600) == place, -4.5, np.exp(1.5 * rows["x"].to_numpy()))
    config = load_config({"data": {"label": "y"}})
    assert fit(open_source(with_columns(rows, y=amounts)), config).config.tasks["y"].loss == "squared"


def test_stored_splits_keep_their_rows():
    rows = pa.table({"a": [f"a{n}" for n in range(40)], "b": np.arange(40) / 4, "c": [[n, 1] for n in range(40)]})
    data = load_config({"data": {"split": "content", "split_by": ["a", "b", "c"], "valid_ratio": 0.1}}).data
    assert np.flatnonzero(validating(open_source(rows), data)).tolist() == [7, 11, 17, 27]
