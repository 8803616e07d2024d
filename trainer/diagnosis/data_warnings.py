"""What would make a run's figures lie: a leaked column, or held-out rows that repeat or precede the training rows."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from jagline.batches.encode import arrays
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.registry import feature_of
from jagline.batches.planning.row_keys import row_keys
from jagline.batches.planning.samples import leading_rows
from jagline.batches.planning.splits import Selection, readable_chunks, split
from jagline.batches.schema.copies import copied_share
from jagline.batches.schema.splitting import structure_of
from jagline.batches.schema.structure import Structure
from jagline.configs.common.errors import UserError
from jagline.trainer import text
from jagline.trainer.diagnosis import leakage
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.runs.inputs import Inputs
from jagline.trainer.training.findings import Caveat, Findings

_LEAKAGE_ROWS = 10_000
_LEAKAGE_COLUMNS = 300
_LEAKAGE_BYTES = 4 << 20
_MOST_SEARCHED_VALUES = 100_000_000
_SMALLEST_SHARE = 0.05


def examine(encoder: Encoder, inputs: Inputs) -> Findings:
    """Looks for leaks and caveats in sampled rows. A bad value is left for training to report, with its place."""
    data = encoder.config.data
    findings = Findings()
    training, held_out = split(inputs.train, data)
    given = {"valid": inputs.valid, "test": inputs.test}
    selections = {name: Selection.everything(source) for name, source in given.items() if source is not None}
    with suppress(UserError):
        # With no figure to qualify, the columns that the model ignores are not worth reading.
        structure = None
        if selections or held_out:
            structure = structure_of(inputs.train, data, encoder.columns(), _label_columns(encoder))
        findings.leaks = _leaks(encoder, training, structure)
        if structure is None:
            return findings
        if held_out is not None and not data.split_inferred:
            selections["valid"] = held_out
        for name, selection in selections.items():
            is_split_off = selection is held_out
            # A model that is split by time goes on to learn from the held-out rows, so a test may copy those too.
            trained = training if is_split_off else Selection.everything(inputs.train)
            with suppress(UserError):
                caveats = [_overlap_caveat(encoder, structure, trained, selection)]
                if not is_split_off:
                    caveats.append(_time_caveat(encoder, structure, trained, selection))
                if any(caveats):
                    findings.caveats[name] = [caveat for caveat in caveats if caveat]
    return findings


def _label_columns(encoder: Encoder) -> list[str]:
    return [task.label for task in encoder.config.tasks.values()]


def _overlap_caveat(encoder: Encoder, structure: Structure, trained: Selection, rows: Selection) -> Caveat | None:
    """Returns a caveat if many of `rows` are copies of training rows, or share a session with one."""
    labels = _label_columns(encoder)
    inputs = [trained.source.require(column) for column in encoder.columns()]
    # Times and row IDs tell rows apart where a few small categories cannot.
    copied = _copied_share(trained, rows, structure.content, labels)
    if not copied and set(inputs) != set(structure.content):
        copied = _copied_share(trained, rows, inputs, labels)
    if copied:
        return Caveat(f"{text.percent(copied)} of these rows are copies of training rows")
    session = structure.session()
    if not session or not rows.source.find(session):
        return None
    keys = row_keys(leading_rows(rows, [session]), [session])
    trained_keys = row_keys(_rows_like(trained, keys, [session], []), [session])
    share = float(np.isin(keys, trained_keys).mean()) if len(keys) else 0.0
    if share < _SMALLEST_SHARE:
        return None
    return Caveat(f"{text.percent(share)} of these rows share their {session} with training rows")


def _time_caveat(encoder: Encoder, structure: Structure, trained: Selection, rows: Selection) -> Caveat | None:
    """Returns a caveat if many of `rows` are older than the newest training rows."""
    time = encoder.config.data.time or next(iter(structure.event_times()), None)
    if not time or not rows.source.find(time):
        return None
    held_out_times = _times(leading_rows(rows, [time])[time])
    training_times = _times(structure.rows[trained.source.require(time)])
    if not len(held_out_times) or not len(training_times):
        return None
    share = float((held_out_times < np.quantile(training_times, 0.9)).mean())
    if share < 2 * _SMALLEST_SHARE:
        return None
    clause = f"{text.percent(share)} of these rows precede the newest tenth of the training rows, by {time}"
    # Rows drawn from the training period are a common and deliberate choice. Rows from before its end are not.
    return Caveat(clause, serious=share >= 0.99)


def _copied_share(trained: Selection, rows: Selection, columns: list[str], labels: list[str]) -> float:
    """Returns the share of `rows` that repeat a training row in `columns`, or 0 if chance explains them."""
    if not columns:
        return 0.0
    sample = leading_rows(rows, [*columns, *labels])
    others = leading_rows(trained, [*columns, *labels])
    if len(others) < trained.source.rows // 2:
        others = pa.concat_tables(
            [others, _rows_like(trained, row_keys(sample, columns), columns, labels)], promote_options="permissive"
        )
    return copied_share(sample, others, columns, labels)


def _rows_like(trained: Selection, keys: np.ndarray, columns: list[str], more: list[str]) -> pa.Table:
    """Returns training rows that have one of `keys` in `columns`, however far into the data, within a bound on work."""
    source = trained.source
    names = {name: source.require(name) for name in [*columns, *more]}
    read = [*names.values(), *filter(None, [trained.column])]
    parts = [pa.schema((name, source.schema.field(spelling).type) for name, spelling in names.items()).empty_table()]
    wanted = np.unique(keys)
    for first, chunk in readable_chunks(source, read, trained.skip_unreadable):
        if not len(wanted) or first * len(read) > _MOST_SEARCHED_VALUES or sum(map(len, parts)) > 2 * len(keys):
            break
        chunk_keys = row_keys(chunk, [names[name] for name in columns])
        kept = wanted[np.searchsorted(wanted, chunk_keys).clip(max=len(wanted) - 1)] == chunk_keys
        if (mask := trained.mask(first, chunk)) is not None:
            kept &= mask
        parts.append(pa.table({name: chunk[spelling] for name, spelling in names.items()}).filter(kept))
    return pa.concat_tables(parts, promote_options="permissive")


def _times(column: pa.ChunkedArray) -> np.ndarray:
    times, present = arrays.seconds(column.combine_chunks())
    return times if present is None else times[present]


def _leaks(encoder: Encoder, training: Selection, structure: Structure | None) -> dict[str, str]:
    """Returns a warning for each column that may leak a label."""
    labels = _label_columns(encoder)
    shared = structure.shared_columns() if structure else []
    rows = leading_rows(training, list(dict.fromkeys([*encoder.columns(), *labels, *shared])))
    warnings = _leaking_columns(encoder, rows.filter(leakage.independent_rows(rows, shared)))
    if warnings and structure is None:  # Sessions or copies may explain them, so those are worth finding after all.
        return _leaks(encoder, training, structure_of(training.source, encoder.config.data, encoder.columns(), labels))
    return warnings


def _leaking_columns(encoder: Encoder, rows: pa.Table) -> dict[str, str]:
    wanted = min(_LEAKAGE_ROWS, max(len(rows) * _LEAKAGE_BYTES // max(rows.nbytes, 1), 1000))
    rows = rows.take(np.random.default_rng(0).permutation(len(rows))[:wanted])
    warnings: dict[str, str] = {}
    for label in encoder.labels:
        encoded = label.encode(rows[str(label.config.label)].combine_chunks())
        labels = leakage.two_classes(encoded)
        if not leakage.can_judge(labels):
            continue
        for column in encoder.columns()[:_LEAKAGE_COLUMNS]:
            if column in warnings:
                continue
            feature = encoder.config.features.get(column)
            ordered = feature is None or feature_of(column, feature).ordered
            finding = leakage.find_leakage(Values.of(rows[column], feature), labels, ordered)
            if finding:
                reason = finding.reason + leakage.meaning_of_positive(encoded, label.config)
                warnings[column] = f"Column {column!r} may leak the label {label.config.label!r}: {reason}."
    return warnings
