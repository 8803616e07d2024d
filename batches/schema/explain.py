"""Describes what inference chose, for the log of a run and as the comments of `jagline init`."""

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.registry import feature_of, sequences_of
from jagline.batches.schema.fit import Fitted
from jagline.configs.loading import config_values
from jagline.configs.run import RunConfig
from jagline.configs.yaml_text import dump_yaml

_LISTED = 8


def role(config: RunConfig, column: str) -> str:
    """Returns a few words on how the model reads a column."""
    return feature_of(column, config.features[column]).describe(config.embedding)


def summary(fitted: Fitted) -> list[str]:
    """Returns lines for the log on the features, sequences, transforms and dropped columns."""
    config = fitted.config
    members = {column for sequence in config.sequences.values() for column in sequence.columns}
    by_role: dict[str, list[str]] = {}
    for column in config.features:
        if column not in members:
            by_role.setdefault(role(config, column), []).append(column)
    lines = [f"{kind[0].upper()}{kind[1:]}: {_listed(columns)}" for kind, columns in by_role.items()]
    for sequence in sequences_of(config):
        lines.append(f"Sequence {sequence.name}, {sequence.describe()}: {_listed(sequence.config.columns)}")
    by_type: dict[str, list[str]] = {}
    for name, transform in config.transforms.items():
        by_type.setdefault(transform.type, []).append(name)
    lines += [f"Transform {kind}: {_listed(names)}" for kind, names in by_type.items()]
    lines += [
        f"{column} shares the table of {feature.table}"
        for column, feature in config.features.items()
        if column in members and feature.table
    ]
    return [*lines, *(f"Dropped {column}: {why}" for column, why in fitted.dropped.items()), *fitted.notes]


def commented_config(fitted: Fitted) -> str:
    """Returns the resolved config as YAML with comments. Keys that are at their defaults are left out."""
    defaults = config_values(RunConfig())
    notes = [*fitted.notes, *(f"Dropped {column}: {why}" for column, why in fitted.dropped.items())]
    lines = [_comment(note) for note in notes]
    for section, entries in config_values(fitted.config).items():
        chosen = {
            key: value for key, value in entries.items() if value != defaults.get(section, {}).get(key) or key == "name"
        }
        if chosen:
            lines += ["", f"{section}:"]
        for key, value in chosen.items():
            if (section, key) == ("embedding", "tables"):
                lines.append("  tables:")
                for table, options in value.items():
                    lines.append(_line("    ", table, options, _table_remark(fitted.statistics, table)))
            else:
                lines.append(_line("  ", key, value, _remark(fitted.config, section, key)))
    return "\n".join(lines).lstrip("\n") + "\n"


def _table_remark(statistics: Statistics, table: str) -> str:
    ids = f"{statistics.distinct[table]:,} distinct IDs" if table in statistics.distinct else ""
    rows = f", {statistics.vocabularies[table].rows:,} rows" if table in statistics.vocabularies else ""
    return ids + rows


def _remark(config: RunConfig, section: str, key: str) -> str:
    if section == "features":
        return role(config, key)
    if section in ("sequences", "tasks", "transforms"):
        return ""
    return str(type(getattr(config, section)).model_fields[key].description or "")


def _line(indent: str, key: str, value: object, remark: str) -> str:
    """Returns one line of YAML, with `remark` as its comment."""

    def inline(item: object) -> str:
        text = dump_yaml([item], inline=True).strip()
        return (dump_yaml([item], inline=True, quoted=True).strip() if "\n" in text else text)[1:-1]

    return f"{indent}{inline(key)}: {inline(value)}" + (f"  {_comment(remark)}" if remark else "")


def _comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def _listed(columns: list[str]) -> str:
    return ", ".join(columns[:_LISTED]) + (f" and {len(columns) - _LISTED} more" if len(columns) > _LISTED else "")
