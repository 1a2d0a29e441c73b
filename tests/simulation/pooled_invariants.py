"""What must also hold where the shards are pooled. `clean` is the same job with f = 0, one server and no fault."""

from collections import Counter
from itertools import pairwise

from quorumsgd.ps.verify import ledger
from quorumsgd.record.bans import read_bans
from tests.commands import events, metrics, summary
from tests.simulation.job import finished_folders

STATED_CHANCE = 1e-3  # that colluders keep a steady liar's lies in the model


def outcome(folder):
    """Return all that must not depend on who has computed what, or on what was undone."""
    result = summary(folder)
    own_steps = {each["step"]: each["loss"] for each in metrics(folder) if not each.get("caught_up")}
    return {name: result.get(name) for name in ("model_sha256", "steps", "best")}, own_steps


def without_a_lie_in_it_the_model_is_the_clean_one(job, clean):
    """Several servers merge their models, so there a lie that any of them has used may be in each."""
    if any(played.liars for server in range(job.config.servers) for played in _rounds_that_count(job, server)):
        return
    has_faulty_server = job.schedule.faulty_servers or "server_attack" in job.schedule.keys
    if has_faulty_server and any("so this one's joins the median" in warning for warning in job.warnings):
        return  # a server that lagged could not tell a true state from a false one, and has said so
    for folder in _sound_folders(job).values():
        (result, losses), (clean_result, clean_losses) = outcome(folder), clean()
        if job.config.servers > 1:  # one that has missed the best step may be unable to get its model, and says so
            result["best"] = clean_result["best"]
        assert result == clean_result, "another model than the clean run's"
        assert losses.items() <= clean_losses.items(), "the metrics are of other steps than the clean run's"


def a_steady_liar_that_stays_leaves_nothing(job, clean):
    """It escapes only by computing nothing in the last step, or by luck as rare as the stated chance."""
    if job.config.servers > 1 or _has_too_many_liars(job):
        return
    kept, banned = job.rounds.kept(0), job.banned_by(0)
    for worker in {worker for played in kept for worker in played.liars} & _steady_liars(job):
        has_left = worker not in banned and worker not in kept[-1].workers
        least_chance = (1 / (job.config.workers - 1)) ** job.rounds.covered[worker]
        steps = [played.step for played in kept if worker in played.liars]
        assert has_left or least_chance <= STATED_CHANCE, f"the lies of worker {worker} at steps {steps} stay"


def no_lie_counts_in_the_last_step(job, clean):
    for server, folder in _sound_folders(job).items():
        for played in job.rounds.kept(server)[-1:]:
            if played.step == summary(folder)["steps"] and not _has_too_many_liars(job):
                assert not played.liars, f"the last step has used the lies of {played.liars}"


def any_banned_workers_recent_lies_are_undone(job, clean):
    """`Ban.step` is when the verdict came, and the lie was told no later."""
    bans = _bans(job) if job.config.servers == 1 else {}
    for played in job.rounds.kept(0):
        for worker in played.liars & bans.keys():
            assert played.step < bans[worker].step - ledger.LEAST_STEPS_UNDONE, f"worker {worker}'s recent lie stays"


def only_those_who_have_lied_are_banned_and_they_stay_out(job, clean):
    for server in range(job.config.servers):
        assert job.banned_by(server) <= job.rounds.have_lied | set(range(job.config.attackers)), "an honest ban"
        for played in job.rounds.played.get(server, []):
            assert not played.workers & played.banned_before, f"step {played.step} has used a banned worker"
    for server, folder in finished_folders(job).items():
        banned = {worker["rank"] for worker in summary(folder)["workers"] if worker["banned"]}
        assert banned == job.banned_by(server), "the summary has lost a ban"


def a_step_is_made_again_only_for_a_reason_and_the_run_says_so(job, clean):
    """So the number of rounds is bounded: each ban and each restart costs at most one more pass."""
    if job.config.servers > 1 or any("in doubt" in life.ending for life in job.lives):
        return
    undone, bans = [], _bans(job)
    for before, after in pairwise(job.rounds.played[0]):
        reached = before.step if before.is_complete else before.step - 1
        if any(bans[worker].back_to is not None for worker in after.banned_before - before.banned_before):
            undone += [(after.step, reached)] * (after.step <= reached)
        elif after.process is before.process:
            assert after.step == before.step + 1, f"step {after.step} follows step {before.step} for no reason"
    assert summary(job.out)["undone_steps"] == sum(last - first + 1 for first, last in undone), f"{undone} were undone"
    said = Counter(event["detail"].partition(" may")[0] for event in events(job.out, "undone"))
    done = Counter(f"steps {first} to {last}" for first, last in undone)
    kills = sum(life.ending == "killed" for life in job.lives)  # a rollback that is cut short is made, and told, again
    assert not done - said and (said - done).total() <= kills, f"the events say {said}, and {done} were undone"


def no_warning_is_false(job, clean):
    false = [each for each in job.warnings if "lacks steps" in each or "goes without one batch" in each]
    assert not false or job.config.servers > 1, false[0]


def _rounds_that_count(job, server):
    return job.rounds.kept(server) if job.config.servers == 1 else job.rounds.played.get(server, [])


def _sound_folders(job):
    faulty = job.schedule.faulty_servers | ({job.config.servers - 1} if "server_attack" in job.schedule.keys else set())
    return {rank: folder for rank, folder in finished_folders(job).items() if rank not in faulty}


def _bans(job):
    return read_bans(job.out, job.config.workers, job.config.f)


def _has_too_many_liars(job):
    return len(job.schedule.liars) > job.config.f


def _steady_liars(job):
    """Mending a job stops its liars, but not the attackers of its config."""
    liars = {liar.rank for liar in job.schedule.liars if liar.is_steady and not job.is_healed}
    return liars | set(range(job.config.attackers))


POOLED_INVARIANTS = (
    only_those_who_have_lied_are_banned_and_they_stay_out,
    a_steady_liar_that_stays_leaves_nothing,
    no_lie_counts_in_the_last_step,
    any_banned_workers_recent_lies_are_undone,
    without_a_lie_in_it_the_model_is_the_clean_one,
    a_step_is_made_again_only_for_a_reason_and_the_run_says_so,
    no_warning_is_false,
)
