"""Opening JSON Lines whose rows each hold a few of many keys: ten times the keys must not cost a hundred times more."""

import json
import random
import time
from pathlib import Path
from statistics import median

from common import Result, interleaved, ratios, scaled

from jagline.batches.sources.opening import open_source

LINES = 20_000
KEYS_PER_LINE = 10


def measure(folder: Path) -> list[Result]:
    def opening(keys: int) -> float:
        path = folder / f"sparse-{keys}.jsonl"
        rng = random.Random(0)
        rows = (
            {"label": line % 2} | {f"key_{key}": rng.randrange(100) for key in rng.sample(range(keys), KEYS_PER_LINE)}
            for line in range(scaled(LINES))
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        start = time.process_time()
        open_source(path)
        return time.process_time() - start

    opening(20)  # so that neither side pays for the imports
    seconds = interleaved({"many": lambda: opening(2000), "few": lambda: opening(200)})
    return [
        Result(
            "Opening sparse JSON Lines with 2,000 keys, time against 200 keys",
            ratios(seconds["many"], seconds["few"]),
            at_most=12,
            detail=f"{median(seconds['many']):.2f} and {median(seconds['few']):.2f} CPU-seconds",
        )
    ]
