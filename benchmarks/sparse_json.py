"""Opening JSON Lines whose rows each hold a few of many keys: ten times the keys must not cost a hundred times more."""

import json
import random
import time
from pathlib import Path

from common import Result, compared, interleaved, scaled

from jagline.batches.sources.opening import open_source

LINES = 20_000
KEYS_PER_LINE = 10


def measure(folder: Path) -> list[Result]:
    def seconds_to_open(keys: int) -> float:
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

    seconds_to_open(20)  # This untimed call pays for the imports.
    seconds = interleaved({"many": lambda: seconds_to_open(2000), "few": lambda: seconds_to_open(200)})
    title = "Opening sparse JSON Lines with 2,000 keys, time against 200 keys"
    return [compared(title, seconds["many"], seconds["few"], "CPU-seconds", 2, at_most=12)]
