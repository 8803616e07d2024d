"""Writes a run and a bundle with today's input contract. Run it once per version of the contract, and never again.

PYTHONPATH=tests python -m support.make_contract_fixture
"""

import json
import os
import shutil

from jagline.configs.contract import VERSION
from jagline.trainer import export, predict, train

from support import FIXTURES

PRICES = ["1.250", "2.400", "3,5", "-"]
REGIONS = ["NA", "EU", "SA"]
HISTORIES = ["5^6^0^0", "7^0^0^0", "6^7^5^8"]
KEYS = ["model.hidden=[4]", "embedding.dim=2", "embedding.init_range=[-0.5,0.5]", "sequences.history.max_length=2"]
KEYS += ["model.name=mlp", "train.epochs=1", "train.tensorboard=false", "data.valid_ratio=0"]

if __name__ == "__main__":
    (out := FIXTURES / f"contract_format_{VERSION}").mkdir()
    os.chdir(out)  # so that the run names no absolute path
    with open("rows.csv", "w") as file:
        print("price;day;hour;region;history;y", file=file)
        for n in range(24):
            cells = PRICES[n % 4], f"{n + 1:02}/03/2024", f"250311{n:02}", REGIONS[n % 3], HISTORIES[n % 3], n % 2
            print(*cells, sep=";", file=file)
    train(None, KEYS, data="rows.csv", label="y", out="run")
    export("run", "bundle")
    (out / "scores.json").write_text(json.dumps(predict("run", "rows.csv")["score"].to_pylist()) + "\n")
    shutil.rmtree("run/receipts")
    (out / "run" / ".lock").unlink()
