"""The steps of a protocol search. None of them gets test patients."""

from collections.abc import Sequence

import numpy as np

from scantrial.base.errors import InputError
from scantrial.models.card import ModelCard
from scantrial.models.model import Model
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sampling import Learned
from scantrial.training.learned_masks import GumbelTopK
from scantrial.training.learned_trajectories import LearnedTrajectory, TrajectoryLearning
from scantrial.training.samplings import Sampling
from scantrial.trial.search import listing, ranking
from scantrial.trial.search.listing import CandidateList
from scantrial.trial.search.ranking import Ranking, Score, Scored
from scantrial.trial.search.settings import STOCK_FAMILIES, SearchSpace
from scantrial.trial.step import StepContext
from scantrial.trial.subset import Subset

_FAMILY_SIZE = 24  # So many candidates stand for all in the shared reader's training.
# A smaller gain is within the luck of a few patients, and is not worth a sequence of its own.
_CUSTOM_HANDICAP = 1.1


def list_candidates(context: StepContext, baseline: Protocol, space: SearchSpace) -> CandidateList:
    """List the baseline's variants that its scanner can play within the budget."""
    return listing.list_candidates(baseline, space, context.monitor.report)


def draw_family(lists: Sequence[CandidateList], seed: int) -> list[ModelCard]:
    """Return the candidates that the shared reader is trained on. Every list has its turn."""
    rng = np.random.default_rng([seed, 0, 4])
    drawn = [
        (turn, listed.candidates[index], listed.baseline)
        for listed in lists
        for turn, index in enumerate(rng.permutation(len(listed.candidates))[:_FAMILY_SIZE])
    ]
    first = sorted(drawn, key=lambda entry: entry[0])[: max(_FAMILY_SIZE, len(lists))]
    return [candidate.imaging(baseline) for _, candidate, baseline in first]


def rank_candidates(
    context: StepContext, shared: Model, listed: CandidateList, validation: Subset
) -> Ranking:
    """Find the candidates under which the shared reader does best on the validation patients."""
    places, candidates = ranking.order_slices(validation, shared), listed.candidates
    rounds = ranking.list_rounds(len(candidates), len(places))
    total, done = sum(survivors * count for survivors, count in rounds), 0

    def score(index: int, count: int) -> Score:
        nonlocal done
        context.monitor.report(done / total)
        done += count
        return score_candidate(context, shared, listed, index, validation, places[:count])

    best = ranking.halve(score, len(candidates), len(places))
    return Ranking(
        best=[Scored(candidate=candidates[index], **score._asdict()) for index, score in best],
        ranked=len(candidates),
        slices=len(places),
        slices_read=total,
        **{key: getattr(listed, key) for key in ("baseline", "dominated", "illegal")},
    )


def score_candidate(
    context: StepContext,
    shared: Model,
    listed: CandidateList,
    index: int,
    validation: Subset,
    places: Sequence[ranking.Place],
) -> Score:
    """Read these slices under one candidate. The head is kept still, so that its masks line up."""
    imaging = listed.candidates[index].imaging(listed.baseline.without_motion())
    scans = context.scans(validation, imaging.protocol)
    return ranking.score_slices(shared.with_imaging(Model(imaging)), scans, validation, places)


def find_winner(rankings: Sequence[Ranking]) -> Scored:
    """Return the candidate with the least loss. A spiral must be clearly better than the stock."""
    leaders = [one.best[0] for one in rankings if one.best]
    if not leaders:
        raise InputError(
            "the scanner can play no protocol of these families within the budget, and near the "
            "reference's contrast. Give a longer budget, or allow more families."
        )

    def weigh(scored: Scored) -> float:
        is_stock = scored.candidate.family in STOCK_FAMILIES
        return scored.loss * (1 if is_stock else _CUSTOM_HANDICAP)

    return min(leaders, key=weigh)


def take_winner(context: StepContext, rankings: Sequence[Ranking]) -> Model:
    """Return the winner's protocol and reconstruction, as a model with no reader yet."""
    return Model(find_winner(rankings).candidate.imaging(rankings[0].baseline))


def learn_sampling(protocol: Protocol) -> Sampling:
    """Return what learns a winner's spiral or lines. GRAPPA and EPI need their regular pattern."""
    if protocol.trajectory:
        return LearnedTrajectory(protocol, TrajectoryLearning(kind="shape", goal="diagnosis"))
    lines = protocol.masks[0]
    is_central_block = len(lines) == lines[-1] - lines[0] + 1 and abs(lines[0] + lines[-1]) <= 1
    has_room = len(lines) < len(protocol.available_lines)
    if is_central_block and has_room and protocol.sequence.family != "echo-planar":
        return GumbelTopK(protocol, Learned(kind="learned", readouts=len(lines)))
    return Sampling(protocol)
