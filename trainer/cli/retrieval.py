"""`jagline recommend`."""

import json
from typing import Annotated, Any

import typer

from jagline.configs.common.errors import UserError
from jagline.trainer.cli import options
from jagline.trainer.cli.options import show
from jagline.trainer.storage.locations import shown


def _file(text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="F", help=text)  # type: ignore[no-any-return]


def recommend(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run on a log, or its bundle.")],
    overrides: options.Overrides = None,
    events: Annotated[list[str] | None, typer.Option(metavar="P", help="The log with the users' histories.")] = None,
    top_k: Annotated[int, typer.Option(min=1, metavar="K", help="Items per user.")] = 10,
    out: Annotated[str | None, _file("A row per user, with `items` and `scores`.")] = None,
    rerank: Annotated[
        str | None, typer.Option(metavar="RANKER", help="A run or bundle on prepared rows, to reorder the items.")
    ] = None,
    candidates: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Items per user for --rerank to pick from. 5 K if not given.")
    ] = None,
    ranker_weight: Annotated[
        float | None,
        typer.Option(
            metavar="W", help="The ranker's share of the score: 1, or 0.25 if its rows had sampled negatives."
        ),
    ] = None,
    keep_seen: Annotated[
        bool | None,
        typer.Option(
            "--keep-seen/--exclude-seen", help="Whether a user's own items may come. By default, as in validation."
        ),
    ] = None,
    allowed: Annotated[str | None, typer.Option(metavar="P", help="A table of the only items to recommend.")] = None,
    where: Annotated[
        str | None, typer.Option(metavar="JSON", help='Rules on the items\' columns: {"price": {"max": 20}}.')
    ] = None,
    exclude: Annotated[str | None, typer.Option(metavar="P", help="A table of items not to recommend.")] = None,
    max_per: Annotated[
        list[str] | None, typer.Option(metavar="COL=N", help="The most items of a list that share a value; repeatable.")
    ] = None,
    items: Annotated[
        list[str] | None, typer.Option(metavar="P", help="A table of new items and changed columns, such as stock.")
    ] = None,
    reasons: Annotated[
        bool, typer.Option("--reasons", help="Add the source and the past item that did most for each item.")
    ] = False,
    user_vectors: Annotated[str | None, _file("Write each user's vector.")] = None,
    item_vectors: Annotated[str | None, _file("Write each item's vector.")] = None,
    nearest_items: Annotated[str | None, _file("Write each item's K nearest items.")] = None,
    allow_custom_head: options.AllowCustomHead = False,
    device: options.Device = "auto",
    nproc: options.Nproc = 1,
) -> None:
    """Write each user's best items, or the vectors behind them."""
    from jagline.trainer.serving.scoring.recommend import recommend as write_lists

    outputs = [path for path in (out, user_vectors, item_vectors, nearest_items) if path]
    if not outputs or (events and not out and not user_vectors):
        raise UserError("Name the file for the recommendations, with --out.")
    conditions = _where(where)
    caps = _caps(max_per or [])
    options.start_ranks(nproc)
    write_lists(
        model,
        events or None,
        top_k,
        out,
        overrides=[f"train.device={device}", *(overrides or ())],
        where=conditions,
        exclude=exclude,
        max_per=caps,
        items=items or None,
        rerank=rerank,
        candidates=candidates,
        ranker_weight=ranker_weight,
        keep_seen=keep_seen,
        reasons=reasons,
        allowed=allowed,
        allow_custom_head=allow_custom_head,
        user_vectors=user_vectors,
        item_vectors=item_vectors,
        nearest_items=nearest_items,
    )
    show("\n".join(f"Wrote {shown(path)}" for path in outputs))


def _where(text: str | None) -> dict[str, Any] | None:
    try:
        where = None if text is None else json.loads(text)
        if not isinstance(where, dict | None):
            raise ValueError("it is no object")
    except (ValueError, RecursionError) as error:
        raise UserError(f"--where takes a JSON object, such as '{{\"in_stock\": true}}': {error}.") from None
    return where


def _caps(given: list[str]) -> dict[str, int]:
    caps = {}
    for cap in given:
        column, _, most = cap.rpartition("=")
        if not (column and most.isdecimal()):
            raise UserError(f"--max-per takes a column and a number, such as category=2, and not {cap!r}.")
        caps[column] = int(most)
    return caps
