"""Which sources of a pipeline add something, as the validation users show."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from jagline.batches.loading.windows import WindowReader
from jagline.trainer.evaluation.list_scoring import Answered, ListScorer
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM
from jagline.trainer.retrieval.ranked import Blend, RankedSources
from jagline.trainer.runtime.distributed import World
from jagline.trainer.workloads.next_item.breakdown import HEADLINE_RANKS, ndcg

_MOST_USERS = 12_000  # whose features are held in memory


class _Users(NamedTuple):
    features: np.ndarray  # [users, candidates, features]
    is_real: np.ndarray  # [users, candidates], as is the next
    hits: np.ndarray
    targets: np.ndarray  # how many each user has


def chosen_blend(pipeline: RankedSources, reader: WindowReader, world: World) -> Blend:
    """Without the sources that add nothing, or with the best alone if that is as good. All ranks call it."""
    blend = pipeline.blend
    held: list[_Users] = []
    alone = dict.fromkeys(blend.served, 0.0)

    def observe(answered: Answered) -> None:
        queries, asked, targets, _ = answered
        usual = pipeline.usual(queries)
        asked = asked[queries.histories.lengths[asked] > 0]
        for name, proposed in usual.by_source.items():
            hits = targets.holds(asked[:, None], proposed.items[asked, :HEADLINE_RANKS])
            alone[name] += ndcg(hits, targets.lengths[asked]).sum()
        if pipeline.ranker:
            candidates = usual.candidates[asked]
            hits = targets.holds(asked[:, None], candidates)
            found = hits.any(1)  # any order of the other users' candidates is as good as the next
            features = pipeline.feature_matrix(queries)[asked[found]]
            held.append(_Users(features, candidates[found] != NO_ITEM, hits[found], targets.lengths[asked[found]]))

    # Its own lists are of no interest, so the cheapest source makes them.
    scorer = ListScorer.over(pipeline.popularity, reader, world)
    scorer.observers.append(observe)
    users = 0
    for batch in scorer.batches({}):
        users += sum(world.all_gather(len(batch.labels)))
        if users >= _MOST_USERS:
            break
    alone = dict(zip(alone, world.sum(torch.tensor(list(alone.values()), dtype=torch.float64)).tolist(), strict=True))
    # Where validation shows nothing, the sources' votes decide.
    order = sorted(alone, key=lambda name: (alone[name], blend.votes[name]))
    single = replace(blend, served=order[-1:], ranks=False)
    if not pipeline.ranker:
        return single
    served = blend.served
    whole = _summed_ndcg(pipeline, served, held, world)
    for name in order[:-1]:
        fewer = [other for other in served if other != name]
        # NDCG over all candidates is the steadier measure, and the headline must not fall either.
        if ((without := _summed_ndcg(pipeline, fewer, held, world)) >= whole).all():
            served = fewer
            whole = without
    return single if alone[order[-1]] >= whole[0] else replace(blend, served=served)


def _summed_ndcg(pipeline: RankedSources, served: list[str], held: list[_Users], world: World) -> np.ndarray:
    """At the headline's cut-off and over all candidates, if only these sources proposed and described them."""
    blend = pipeline.blend
    assert pipeline.ranker is not None
    total = torch.zeros(2, dtype=torch.float64)
    for users in held:
        features = users.features.copy()
        for name in blend.votes.keys() - served:
            features[:, :, blend.columns(name)] = blend.means[blend.columns(name)]
        proposed = users.is_real & features[:, :, [blend.columns(name).start for name in served]].any(2)
        order = np.argsort(np.where(proposed, -pipeline.ranker(features), np.inf), 1, kind="stable")
        hits = np.take_along_axis(users.hits & proposed, order, 1)
        total += torch.tensor([ndcg(hits[:, :ranks], users.targets).sum() for ranks in (HEADLINE_RANKS, CANDIDATES)])
    return np.asarray(world.sum(total).numpy())
