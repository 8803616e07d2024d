"""Answers `/explain` on a thread and within limits of its own, since one row costs about a thousand predictions."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.explanation.bundle_explainer import BundleExplainer
from jagline.trainer.serving.http.limits import Limits, Refusal
from jagline.trainer.serving.http.requests import ExplainRequest

_BYTES_PER_VALUE = 100  # of the answer, while it is a list of dicts


class Explanations:
    """Explains one request at a time. It holds the model for one batch only, so predictions run in between."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._thread = ThreadPoolExecutor(1, "jagline-explainer")
        self._explainers = WeakKeyDictionary[RowModel, BundleExplainer]()
        self._pending = 0

    async def answer(self, body: bytes, model: RowModel) -> dict[str, Any]:
        if not self._limits.explained_rows:
            raise Refusal(403, "This server explains no rows, as it was started with --max-explain-rows 0.")
        # Otherwise waiting explanations could take up all of --max-pending, and predictions would be refused.
        if self._pending >= min(self._limits.pending_explanations, max(self._limits.pending - 1, 1)):
            raise Refusal(503, "The server has too many explanations pending. Try again shortly.")
        self._pending += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._explain, body, model)
        finally:
            self._pending -= 1

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _explain(self, body: bytes, model: RowModel) -> dict[str, Any]:
        limits = self._limits
        deadline = time.monotonic() + limits.explanation_seconds
        rows = ExplainRequest.parse(body, limits).rows
        if not rows:
            return {"rows": []}
        if model not in self._explainers:
            self._explainers[model] = BundleExplainer(model)
        explainer = self._explainers[model]
        limits.check_growth(len(rows) * explainer.empty_table().num_columns * _BYTES_PER_VALUE)

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise Refusal(
                    413,
                    f"Explaining these rows takes over {limits.explanation_seconds:g} seconds. Send fewer at a time, "
                    "or use `jagline explain`.",
                )

        return {"rows": explainer.table_of(model, model.read(rows), before_call=check_deadline).to_pylist()}
