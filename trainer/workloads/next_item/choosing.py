"""Chooses which of a pipeline's sources to serve, by what each adds on the validation users."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from jagline.batches.loading.windows import WindowReader
from jagline.trainer.evaluation.list_scoring import Answered, ListScorer
from jagline.trainer.retrieval.lists import CANDIDATES, NO_ITEM
from jagline.trainer.retrieval.ranked import Blend, RankedSources
from jagline.trainer.runtime.distributed import World
from jagline.trainer.tasks.metrics.lists import ndcg
from jagline.trainer.workloads.next_item.breakdown import HEADLINE_RANKS

_MOST_USERS = 12_000  # the choice uses about this many users, since their features are all held in memory


class _Users(NamedTuple):
    """A batch of validation users, with what is needed to rank their candidates again."""

    features: np.ndarray  # [users, candidates, features]
    is_real: np.ndarray  # [users, candidates]: False for padding
    hits: np.ndarray  # [users, candidates]: True for a held-out item
    targets: np.ndarray  # each user's number of held-out items


def chosen_blend(pipeline: RankedSources, reader: WindowReader, world: World) -> Blend:
    """Returns the pipeline's blend without the sources that add nothing. All ranks must call it.

    If the best source alone does as well as the ranker, only that source is served.
    """
    blend = pipeline.blend
    ndcg_alone, batches = _observe_validation(pipeline, reader, world)
    # Where validation cannot tell sources apart, their weights in the vote decide.
    worst_first = sorted(ndcg_alone, key=lambda name: (ndcg_alone[name], blend.votes[name]))
    best_source = worst_first[-1]
    best_alone = replace(blend, served=[best_source], ranks=False)
    if not pipeline.ranker:
        return best_alone
    served = blend.served
    ndcg_served = _summed_ndcg(pipeline, served, batches, world)
    for name in worst_first[:-1]:
        fewer = [other for other in served if other != name]
        ndcg_fewer = _summed_ndcg(pipeline, fewer, batches, world)
        # Neither figure may fall: NDCG over all candidates is the steadier, and NDCG at 10 is the one reported.
        if (ndcg_fewer >= ndcg_served).all():
            served = fewer
            ndcg_served = ndcg_fewer
    return best_alone if ndcg_alone[best_source] >= ndcg_served[0] else replace(blend, served=served)


def _observe_validation(
    pipeline: RankedSources, reader: WindowReader, world: World
) -> tuple[dict[str, float], list[_Users]]:
    """Returns each source's NDCG at 10 when it is alone, summed over all ranks' users, and this rank's users."""
    batches: list[_Users] = []
    ndcg_alone = dict.fromkeys(pipeline.blend.served, 0.0)

    def observe(answered: Answered) -> None:
        queries, asked, targets, _ = answered
        proposals = pipeline.default_proposals(queries)
        asked = asked[queries.histories.lengths[asked] > 0]
        for name, proposed in proposals.by_source.items():
            hits = targets.holds(asked[:, None], proposed.items[asked, :HEADLINE_RANKS])
            ndcg_alone[name] += ndcg(hits, targets.lengths[asked]).sum()
        if pipeline.ranker:
            candidates = proposals.candidates[asked]
            hits = targets.holds(asked[:, None], candidates)
            has_hit = hits.any(1)  # the other users score 0 in any order, so they need not be kept
            users = asked[has_hit]
            features = pipeline.feature_matrix(queries)[users]
            batches.append(_Users(features, candidates[has_hit] != NO_ITEM, hits[has_hit], targets.lengths[users]))

    # The scorer only feeds `observe`, and its own lists are not used, so the cheapest source makes them.
    scorer = ListScorer.over(pipeline.popularity, reader, world)
    scorer.observers.append(observe)
    observed_users = 0
    for batch in scorer.batches({}):
        observed_users += sum(world.all_gather(len(batch.labels)))
        if observed_users >= _MOST_USERS:
            break
    totals = world.sum(torch.tensor(list(ndcg_alone.values()), dtype=torch.float64)).tolist()
    return dict(zip(ndcg_alone, totals, strict=True)), batches


def _summed_ndcg(pipeline: RankedSources, served: list[str], batches: list[_Users], world: World) -> np.ndarray:
    """Returns the summed NDCG at 10, and that over all candidates, if only the `served` sources were used."""
    blend = pipeline.blend
    assert pipeline.ranker is not None
    total = torch.zeros(2, dtype=torch.float64)
    for users in batches:
        features = users.features.copy()
        for name in blend.votes.keys() - served:
            features[:, :, blend.columns(name)] = blend.means[blend.columns(name)]
        # A source's first feature is its vote, which is 0 for an item that it did not propose.
        proposed = users.is_real & features[:, :, [blend.columns(name).start for name in served]].any(2)
        order = np.argsort(np.where(proposed, -pipeline.ranker(features), np.inf), 1, kind="stable")
        hits = np.take_along_axis(users.hits & proposed, order, 1)
        total += torch.tensor([ndcg(hits[:, :ranks], users.targets).sum() for ranks in (HEADLINE_RANKS, CANDIDATES)])
    return np.asarray(world.sum(total).numpy())
