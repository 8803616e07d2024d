"""Shapley values by orders of the players: all orders for a few players, and a fixed sample for more.

An order starts from one background row, and lets the players take the explained row's values one after another. A
player's share is the change in the model's output at its turn, averaged over the orders. The changes along an order
add up to the whole difference, so the shares always do.

Captum's `ShapleyValueSampling` is this method, but does not fit. It draws its orders from torch's global generator,
so that a row's result would depend on the rows before it. It takes one baseline a call, and it imports matplotlib,
which a server does not have.
"""

from itertools import permutations

import numpy as np

from jagline.trainer.explanation.background import ROWS, shuffled_order

MOST_EXACT_PLAYERS = 5
SAMPLED_ORDERS = 2 * ROWS  # one order for each background row, and its reverse


class Orders:
    """The mixed rows to score for one explained row, and how their outputs become Shapley values.

    Attributes:
        takes_row: [mixed rows, players]: whether the player has the explained row's values, or the background's.
        background_rows: [mixed rows]: the background row that fills in the other players.
    """

    def __init__(self, players: int) -> None:
        turns, starts = _turns(players)
        self.steps = turns.size
        # Orders that start from the same background row share some mixed rows, which are scored once.
        inner = turns[:, None, :] < np.arange(1, players)[None, :, None]
        described = np.column_stack([np.repeat(starts, players - 1), np.packbits(inner.reshape(-1, players), axis=1)])
        distinct, inverse = np.unique(described.astype(np.uint8), axis=0, return_inverse=True)
        self.background_rows = distinct[:, 0].astype(np.int64)
        self.takes_row = np.unpackbits(distinct[:, 1:], axis=1, count=players).astype(bool)

        # Each order's way through the outputs of the background's rows, the explained row and the mixed rows.
        inner_way = ROWS + 1 + inverse.reshape(len(turns), players - 1)
        ways = np.column_stack([starts, inner_way, np.full(len(turns), ROWS)])
        self._before = np.take_along_axis(ways, turns, axis=1)
        self._after = np.take_along_axis(ways, turns + 1, axis=1)

    def __len__(self) -> int:
        return len(self.takes_row)

    def shapley_values(self, background: np.ndarray, explained: np.ndarray, mixed: np.ndarray) -> np.ndarray:
        """Returns [rows, players, width], from outputs [ROWS, width], [rows, width] and [rows, mixed rows, width]."""
        for_each_row = np.broadcast_to(background, (len(explained), *background.shape))
        outputs = np.concatenate([for_each_row, explained[:, None], mixed], axis=1)
        return np.asarray((outputs[:, self._after] - outputs[:, self._before]).mean(axis=1))


def _turns(players: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each player's turn in each order, as [orders, players], and the background row of each order."""
    if players <= MOST_EXACT_PLAYERS:
        every_order = np.array(list(permutations(range(players))))
        turns = np.tile(every_order, (ROWS, 1))
    else:
        # An order together with its reverse shares out any interaction of two players exactly.
        drawn = np.array([shuffled_order(players, seed) for seed in range(ROWS)])
        turns = np.stack([drawn, players - 1 - drawn], axis=1).reshape(-1, players)
    return turns, np.repeat(np.arange(ROWS), len(turns) // ROWS)
