"""Several servers on the virtual clock: their states come together again, and they stop early at one step."""

import random
from collections import Counter
from itertools import product

import pytest
import torch

from quorumsgd.messages import are_equal
from quorumsgd.ps.replicas import agreement
from quorumsgd.ps.replicas.middle_state import middle_state
from quorumsgd.ps.replicas.published_states import GO, STOP, UNSURE
from quorumsgd.ps.replicas.stop_vote import agree_on_stop
from quorumsgd.record.checkpoint import sound_checkpoints
from quorumsgd.record.layout import server_folder
from tests.commands import metrics, summary
from tests.simulation.invariants import check
from tests.simulation.job import SimulatedJob, finished_folders
from tests.simulation.schedule import Fault, Schedule

ALONE = {"workers": 3, "f": 1, "min_f": 0, "steps": 20, "checkpoint_every": 3}
SERVERS = {"servers": 4, "f_servers": 1}
ADAM = ALONE | SERVERS | {"optimizer": {"name": "adam", "lr": 0.01}}
MISSED_REPLY = Fault("error", "worker-1", step=7, steps=1, server=1)


def last_states(keys, *faults):
    def states(job):
        folders = [server_folder(job.out, rank) / "checkpoint" for rank in range(3)]
        newest = [max(sound_checkpoints(folder), key=lambda each: each.step) for folder in folders]
        return [{name: tensor.clone() for name, tensor in each.tensors("server").items()} for each in newest]

    return check(Schedule(keys, list(faults)), states)


def test_a_server_that_is_frozen_while_it_asks_misses_a_reply_and_drifts_for_that_step_only():
    schedule = Schedule(ADAM | {"steps": 30, "checkpoint_every": 5}, [Fault("freeze", "server-1", step=7, seconds=2.5)])
    records = check(schedule, lambda job: metrics(job.out / "server-1"))
    assert [(each["step"], each["replies"]) for each in records if each["drift"]] == [(7, 2)]


@pytest.mark.parametrize(
    "keys",
    [{}, {"agree_every": 4}, {"server_attack": "reverse"}, {"audit": 1}, {"compress": "int4"}, {"servers": 5}],
    ids=["plain", "rare merges", "a liar", "momenta on the server", "estimates", "five servers"],
)
def test_after_a_missed_reply_the_optimizers_and_rules_states_are_equal_again(keys):
    first, second, third = last_states(ADAM | keys, MISSED_REPLY)
    assert are_equal(first, second) and are_equal(first, third)


def test_merging_the_models_alone_leaves_the_states_apart(monkeypatch):
    monkeypatch.setattr(agreement.Replicas, "_merge_states", lambda *_: None)
    first, second, _ = last_states(ADAM, MISSED_REPLY)
    assert not first["optimizer.0.exp_avg_sq"].equal(second["optimizer.0.exp_avg_sq"])


def test_without_faults_no_state_travels(monkeypatch):
    monkeypatch.delattr(agreement.Replicas, "_merge_states")
    check(Schedule(ADAM | {"server_attack": "reverse"}))


def test_a_server_that_has_run_on_keeps_the_last_merges_model_for_a_slower_one():
    """Under an audit nothing holds servers 0 and 2 back, while server 1 asks again, and too few tell it of that."""
    faults = [Fault("delay", "server-2", step=4, seconds=0.55, op="model", steps=1, server=1)]
    faults += [Fault("error", "server-3", step=3), Fault("error", "server-2", step=3, op="status")]
    keys = ADAM | {"audit": 1, "agree_every": 4, "steps": 12}
    records = check(Schedule(keys, faults), lambda job: metrics(job.out / "server-1"))
    assert "caught_up" not in records[3] and records[3]["drift"] == 0


def test_a_liar_who_echoes_each_servers_state_cannot_keep_them_apart():
    def merged(*numbers):
        return middle_state([{"x": torch.tensor(number)} for number in numbers], f=1)["x"].item()

    # The honest have 0, 0 and 8. The last of them gets its own back from the liar, and still moves half the way.
    assert (merged(0.0, 0.0, 8.0, 0.0), merged(0.0, 0.0, 8.0, 8.0)) == (0, 4)
    # Two camps among five servers. Each camp's median would be its own value.
    assert merged(0.0, 0.0, 8.0, 8.0, 0.0) == merged(0.0, 0.0, 8.0, 8.0, 8.0) == 4
    assert merged(1.0, 2.0, 4.0, torch.nan) == 3 and merged(7, 7, 9, -100) == 7


def test_a_liar_and_one_honest_server_make_no_state():
    honest, lie, other_layout = {"x": torch.zeros(1)}, {"x": torch.ones(1)}, {"x": torch.zeros(2)}
    assert middle_state([honest, lie, other_layout], f=1) is None


def test_a_number_that_has_overflowed_on_all_servers_does_not_stop_the_merge():
    copies = [{"x": torch.tensor([torch.inf, last])} for last in (1.0, 2.0, 3.0)]
    assert middle_state(copies, f=1)["x"].tolist() == [torch.inf, 2]


class NotCastYet(Exception):
    pass


class Replay:
    """One honest server's rounds, as far as the votes are known. `lies` has what each liar tells it in each round."""

    def __init__(self, rank, cast, lies):
        self._rank, self._cast, self._lies, self._number = rank, cast, lies, -1

    def exchange(self, vote):
        return Counter(self._votes(vote).values())

    def hear_leader(self, vote, leader, is_needed):
        return self._votes(vote)[leader]

    def _votes(self, vote):
        self._number += 1
        self._cast[self._rank, self._number] = vote
        honest = {rank for rank, _ in self._cast}
        if any((rank, self._number) not in self._cast for rank in honest):
            raise NotCastYet
        return {rank: self._cast[rank, self._number] for rank in honest} | self._lies[self._number]


def outcomes(wishes, liars, chance):
    f, rounds = len(liars), range(1 + 3 * (len(liars) + 1))
    cast, decided = {(rank, 0): wish for rank, wish in wishes.items()}, {}
    votes = [STOP, STOP, GO, GO, UNSURE, None]
    lies = {rank: [{liar: chance.choice(votes) for liar in liars} for _ in rounds] for rank in wishes}
    while len(decided) < len(wishes):
        for rank in wishes.keys() - decided.keys():
            try:
                decided[rank] = agree_on_stop(wishes[rank], Replay(rank, cast, lies[rank]), len(wishes) + f, f)
            except NotCastYet:
                continue
            cast |= {(rank, number): decided[rank] for number in rounds if (rank, number) not in cast}
    return set(decided.values())


@pytest.mark.parametrize(("servers", "f", "tries"), [(4, 1, 400), (7, 2, 30)])
def test_liars_who_tell_each_server_another_vote_neither_split_nor_overrule_them(servers, f, tries):
    chance = random.Random(0)
    for wishes, _ in product(product([STOP, GO], repeat=servers - f), range(tries)):
        liars = chance.sample(range(servers), f)
        honest = [rank for rank in range(servers) if rank not in liars]
        decided = outcomes(dict(zip(honest, wishes, strict=True)), liars, chance)
        assert len(decided) == 1 and decided <= set(wishes)


# The test loss rises from the first evaluation on, so that step 2 is the best and step 2 + 2 * 8 the last.
STOPPING = ALONE | {"steps": 30, "data": {"test_sign": -1}, "eval_every": 2, "keep_best": "test_loss", "early_stop": 8}


def test_a_resume_keeps_an_early_stop_and_votes_anew_under_another_patience(tmp_path):
    def last_steps(early_stop, steps=30):
        job = SimulatedJob(Schedule(STOPPING | SERVERS | {"early_stop": early_stop, "steps": steps}), tmp_path).play()
        return [summary(folder)["steps"] for folder in finished_folders(job).values()]

    assert last_steps(2) == last_steps(2) == [6] * 4
    assert last_steps(8, steps=9) == [9] * 4
    assert last_steps(3) == [9] * 4  # steps 4, 6 and 8 were worse than step 2


def results(keys, *faults):
    def of_each_server(job):
        return {
            rank: (*map(summary(folder).get, ("steps", "model_sha256")), (folder / "best.safetensors").read_bytes())
            for rank, folder in finished_folders(job).items()
        }

    return check(Schedule(keys, list(faults), faulty_servers=frozenset([3])), of_each_server)


@pytest.fixture(scope="module")
def single_servers_result():
    result = check(Schedule(STOPPING), lambda job: (summary(job.out), (job.out / "best.safetensors").read_bytes()))
    assert (result[0]["steps"], result[0]["best"]["step"]) == (18, 2)
    return 18, result[0]["model_sha256"], result[1]


STORIES = {
    "no fault": ({}, []),
    "rare merges under an audit": ({"agree_every": 7, "audit": 1}, []),
    "a liar to all": ({}, [Fault("reversed", "server-3", op="vote")]),
    "a liar to one": ({}, [Fault("reversed", "server-3", op="vote", server=1)]),
    "a liar among three": ({"servers": 3}, [Fault("reversed", "server-2", op="vote", server=1)]),
    "a dead server": ({}, [Fault("crash", "server-3", step=5)]),
    "a server that never votes": ({}, [Fault("delay", "server-3", op="vote")]),
    "a resume": ({}, [Fault("power cut", step=11)]),
    "a resume in the last vote": ({}, [Fault("servers killed", step=18, after=0.15)]),
    "one that misses the best step": ({}, [Fault("crash", "server-0", step=1, seconds=1.0)]),
    "one that misses the last step": ({}, [Fault("freeze", "server-0", step=15, after=0.05, seconds=2.0)]),
    "one whose wish is needed after it has missed evaluations": (
        {},
        [Fault("crash", "server-0", step=4, seconds=1.0), Fault("reversed", "server-3", op="vote")],
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_several_servers_stop_early_with_the_single_servers_models(story, single_servers_result):
    keys, faults = STORIES[story]
    by_rank = results(STOPPING | SERVERS | keys, *faults)
    expected = single_servers_result if "audit" not in keys else results(STOPPING | {"audit": 1})[0]
    assert [by_rank[rank] for rank in range(3)] == [expected] * 3


@pytest.mark.parametrize("seed", range(12))
def test_servers_with_different_wishes_and_a_faulty_one_stop_at_one_step(seed, monkeypatch, tmp_path):
    chance = random.Random(seed)
    faulty, *sound = chance.sample(range(4), 4)

    def with_two_of_three_for_a_stop(_, rounds, servers, f):
        wish = GO if rounds.rank == sound[rounds.step % 3] else STOP
        return agree_on_stop(wish, rounds, servers, f)

    monkeypatch.setattr(agreement, "agree_on_stop", with_two_of_three_for_a_stop)
    kinds = [chance.choice(["reversed", "error", "delay", None]) for _ in sound]
    faults = [
        Fault(kind, f"server-{faulty}", seconds=chance.choice([0.45, 4]), op="vote", server=rank)
        for rank, kind in zip(sound, kinds, strict=True)
        if kind
    ]
    job = SimulatedJob(Schedule(STOPPING | SERVERS | {"steps": 8}, faults, seed), tmp_path).play()
    assert len({summary(finished_folders(job)[rank])["steps"] for rank in sound}) == 1
