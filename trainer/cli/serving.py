"""`jagline export`, `serve` and `dump`."""

import logging
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra
from jagline.trainer.cli import options
from jagline.trainer.cli.options import show
from jagline.trainer.serving.http.limits import Limits
from jagline.trainer.storage.locations import location, shown

State = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|valkey://HOST",
        envvar="JAGLINE_STATE",
        help="Where events and changes to items are kept. By default, in MODEL.state.db beside the model.",
    ),
]


def export(
    run: options.Run,
    out: Annotated[str, typer.Option("--out", metavar="BUNDLE", help="The folder to write.")],
    overrides: options.Overrides = None,
    dtype: Annotated[str, typer.Option(metavar="fp32|fp16|int8", help="How the tables are stored.")] = "fp32",
    data: Annotated[
        list[str] | None, typer.Option(metavar="P", help="Rows to check the bundle on. By default, the run's.")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Add model.onnx.")] = False,
    tolerance: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="The largest gap in score to accept. By default, by dtype.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Write a run's best model as a bundle, which scores without TorchRec."""
    from jagline.trainer.serving.exporting import export as write

    result = write(run, out, dtype, data=data or None, onnx=onnx, tolerance=tolerance, overrides=overrides or ())
    if json:
        show(result)
    else:
        _show_export(result, out, dtype, onnx)


def _show_export(result: dict[str, Any], out: str, dtype: str, onnx: bool) -> None:
    sizes = ", ".join(f"{part.replace('_', ' ')} {_size(size)}" for part, size in result["bytes"].items() if size)
    show(f"Wrote {shown(out)}: step {result['step']:,}, {dtype}, {_size(sum(result['bytes'].values()))} ({sizes}).")
    origin = " made up from the encoders, as the run has no data file to read" if result["made_up_rows"] else ""
    show(
        f"Checked against the run on {result['rows']:,} rows{origin}: the largest gap is "
        f"{result['largest_gap']:.2g}, within {result['tolerance']:g}."
    )
    if result.get("index") == "faiss":
        show(f"The item index finds {result['index_recall']:.1%} of the top ten that an exact search finds.")
    elif "index" in result:
        show("Items are searched exactly.")
    if onnx:
        show(f"Checked model.onnx with onnxruntime: the largest gap to the bundle is {result['onnx_largest_gap']:.2g}.")


def serve(
    bundle: Annotated[str, typer.Argument(metavar="MODEL", help="A bundle, a run, or the folder of a publish.to.")],
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8000,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Listen beyond loopback although JAGLINE_SERVE_TOKEN is not set.")
    ] = False,
    max_rows: Annotated[int, typer.Option(min=1, metavar="N", help="Rows per request; more get 413.")] = Limits.rows,
    max_body: Annotated[
        str, typer.Option(metavar="SIZE", help="Bytes per request; more get 413.")
    ] = f"{Limits.body_bytes >> 20}MiB",
    max_pending: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests under way; more get 503.")
    ] = Limits.pending,
    max_connections: Annotated[
        int, typer.Option(min=1, metavar="N", help="Open connections; one more displaces the longest idle.")
    ] = Limits.connections,
    batch_rows: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most rows of a micro-batch.")
    ] = Limits.batch_rows,
    threads: Annotated[int, typer.Option(min=1, metavar="N", help="Threads that the head computes on.")] = 1,
    poll_seconds: Annotated[float, typer.Option(min=0.01, metavar="S", help="Time between looks for deltas.")] = 1.0,
    allow_custom_head: options.AllowCustomHead = False,
    keep_alive: Annotated[
        float, typer.Option(min=0.1, metavar="S", help="How long a connection may idle between two requests.")
    ] = Limits.keep_alive_seconds,
    device: options.Device = "auto",
    events: Annotated[
        list[str] | None,
        typer.Option(metavar="P", help="A log, whose events the state gains before the server starts."),
    ] = None,
    state: State = None,
    max_history: Annotated[
        int, typer.Option(min=1, metavar="N", help="The newest events that the state keeps of a user.")
    ] = Limits.history,
    max_explain_rows: Annotated[
        int, typer.Option(min=0, metavar="N", help="The most rows of a request to /explain. 0 turns that route off.")
    ] = Limits.explained_rows,
) -> None:
    """Score requests over HTTP. With JAGLINE_SERVE_TOKEN set, they need it as a bearer token."""
    require_extra("serve", "The server", "fastapi", "orjson", "prometheus_client", "uvicorn")
    limits = Limits(
        rows=max_rows,
        body_bytes=_body_bytes(max_body),
        pending=max_pending,
        batch_rows=batch_rows,
        connections=max_connections,
        history=max_history,
        keep_alive_seconds=keep_alive,
        explained_rows=max_explain_rows,
    )
    _refuse_wrong_path(bundle)
    import torch

    from jagline.trainer.retrieval.model import ItemModel
    from jagline.trainer.serving.http import server
    from jagline.trainer.serving.state.histories import Histories
    from jagline.trainer.serving.state.loading import load_log
    from jagline.trainer.serving.state.opening import open_store, store_errors_as_user_errors
    from jagline.trainer.workloads.stored import follow

    token = _token(server.TOKEN_VARIABLE, no_token)
    listener = server.listen(host, port, guarded=bool(token) or no_token)
    torch.set_num_threads(threads)
    follower = follow(bundle, allow_custom_head, device)
    server.allow_more_files()
    model = follower.model
    if (events or state) and not isinstance(model, ItemModel):
        raise UserError(f"{shown(bundle)} scores rows. --events and --state are for a model of a log.")
    store = open_store(state, bundle)
    with store_errors_as_user_errors():
        if isinstance(model, ItemModel):
            logging.getLogger("jagline").info("Events and changes to items are kept in %s.", store.name)
            if events:
                load_log(events, Histories(store, max_history), model)
        del model  # This reference would keep the first model in memory after a newer one replaces it.
        running = server.Server(follower, listener, limits, token, poll_seconds, store)
    running.take_over_process()
    print(f"Serving step {follower.model.step:,} at {running.url}", flush=True)
    running.run()


def _body_bytes(max_body: str) -> int:
    from jagline.configs.section import parse_bytes

    try:
        return int(parse_bytes(max_body))
    except ValueError as error:
        raise UserError(f"--max-body cannot be {max_body!r}: {error}.") from None


def _refuse_wrong_path(model: str) -> None:
    """Raises `UserError` for what is neither a run nor a bundle, without waiting for the slow imports."""
    from jagline.trainer.bundles.bundle import Bundle

    if not (location(model) / "run.json").is_file():
        Bundle(model)


def _token(variable: str, no_token: bool) -> str | None:
    token = os.environ.get(variable, "").strip() or None
    if token is None and variable in os.environ and not no_token:
        raise UserError(f"{variable} is set, but empty. Give it a secret, or unset it.")
    return token


def dump(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="What `jagline serve` was given.")],
    events: Annotated[str | None, typer.Option(metavar="F", help="Write the stored events, as a log.")] = None,
    items: Annotated[str | None, typer.Option(metavar="F", help="Write the item table, with all changes.")] = None,
    state: State = None,
    allow_custom_head: options.AllowCustomHead = False,
) -> None:
    """Write what a server has collected, for the next training."""
    from jagline.trainer.serving.state.dump import dump as write

    written = write(model, events, items, state=state, allow_custom_head=allow_custom_head)
    paths = {"events": events, "items": items}
    show("\n".join(f"Wrote {shown(str(paths[kind]))}: {rows:,} {kind}" for kind, rows in written.items()))


def _size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.1f} kB"


COMMANDS: list[Callable[..., None]] = [export, serve, dump]
