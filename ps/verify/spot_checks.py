"""The audits of the verified mean: it draws results by their risk, bans liars, and says how far to go back."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from quorumsgd.ps.roster import Banned, Roster
from quorumsgd.ps.verify import audit
from quorumsgd.ps.verify.backlog import Backlog, Finding, OpenAudit
from quorumsgd.ps.verify.base import Verifier, doubt
from quorumsgd.ps.verify.claim import Claims
from quorumsgd.ps.verify.ledger import LEAST_STEPS_UNDONE, Ledger
from quorumsgd.ps.verify.risk import ALARMING, UsualLengths, chance_of_audit

CLOSING_STEPS = 10  # they are checked whole, since no training would follow to wear a lie off
AFTER_A_BAN = 3  # times as many are drawn while f allows for more liars, since one is seldom alone
SHARE_UNDONE = 0.5  # of a run's steps, which may be spent on undoing more than a steady liar's work


@dataclass
class SpotChecks(Verifier):
    replies: int  # how many of a question's results are drawn on average, besides the long ones
    last_step: int  # or the first at which the run may stop early
    can_undo: bool  # or else every audit ends before its step does
    backlog: Backlog
    roster: Roster
    _ledger: Ledger = field(default_factory=Ledger)
    _usual: UsualLengths = field(default_factory=UsualLengths)

    @property
    def audits(self) -> int:
        return self.backlog.computed

    def may_end_at(self, step: int) -> None:
        self.last_step = step

    def verdicts(self, step: int, answered: Set[int], claims: Claims) -> list[Banned]:
        lengths, undrawn, must_wait = claims.lengths(answered), [], not self.can_undo or self._is_closing(step)
        least_chance = self.replies / len(claims.group_of)
        is_wary = bool(self.roster.banned) and self.roster.liars_left() > 0
        even_chance = least_chance * (AFTER_A_BAN if is_wary else 1)
        for shard in sorted(answered):
            op, draw = claims.tasks[shard].op, audit.SECRET.random()
            times_usual = self._usual.times_usual(op, lengths[shard])
            is_suspect = self.backlog.recomputer.is_suspect(claims.worker_of(shard))
            is_owed = is_suspect or self._is_closing(step) or self._ledger.is_new(claims.worker_of(shard))
            if not is_owed and draw >= chance_of_audit(least_chance, times_usual, even_chance):
                undrawn.append(shard)
                continue
            is_typical = draw < even_chance or not self._usual.knows(op)
            is_alarming = times_usual >= ALARMING
            be_sure = is_alarming or step == self.last_step  # or colluders could vouch for each other to the end
            self.backlog.add(OpenAudit(claims(shard), lengths[shard] if is_typical else None, be_sure, is_suspect))
            must_wait |= is_alarming

        findings = self.backlog.all(step) if must_wait else self.backlog.ready(step)
        if any(finding.mismatch for finding in findings):  # liars tend to strike together
            for shard in undrawn:
                self.backlog.add(OpenAudit(claims(shard), None, must_be_sure=True))
            findings += self.backlog.all(step)
        bans = self._judge(step, findings)

        cleared = {each.claim.task.shard for each in findings if _is_surely_sound(each, step)}
        liars = {ban.peer for ban in bans}
        for worker in {claims.worker_of(shard) for shard in answered - cleared} - liars:
            self._ledger.note_unchecked(worker, step)
        return bans

    def last_verdicts(self, step: int) -> list[Banned]:
        return self._judge(step, self.backlog.all(step))

    def export(self) -> dict[str, Any]:
        return {"audits": self.audits, "ledger": self._ledger.export()}

    def load(self, state: dict[str, Any]) -> None:
        self.backlog.forget()
        self.backlog.computed = max(self.backlog.computed, state.get("audits", 0))  # undone steps were audited too
        self._ledger.load(state.get("ledger", []))

    def _is_closing(self, step: int) -> bool:
        return step > self.last_step - CLOSING_STEPS

    def _judge(self, step: int, findings: Sequence[Finding]) -> list[Banned]:
        false: dict[int, list[Finding]] = {}
        for finding in findings:
            claim = finding.claim
            if finding.mismatch is not None:
                false.setdefault(claim.worker, []).append(finding)
            elif finding.lengths is not None:
                self._usual.learn(claim.task.op, finding.lengths)
        for claim, mismatch, chance_of_collusion, _ in findings:
            if mismatch is None and claim.worker not in false:
                # It may have begun to lie in its next task of that very step.
                self._ledger.note_pass(claim.worker, claim.task.step - 1, chance_of_collusion)
        bans = [self._ban(worker, false[worker]) for worker in sorted(false.keys() - self.roster.banned.keys())]
        if len(bans) > self.roster.liars_left():
            raise doubt(self.roster, step, bans)
        return bans

    def _ban(self, worker: int, findings: Iterable[Finding]) -> Banned:
        back_to, detail = [], ""
        for claim, mismatch, _, _ in findings:
            assert mismatch is not None
            detail = detail or mismatch.detail
            excused_at = self.backlog.recomputer.first_excused.get(worker, claim.task.step)
            if excused_at < claim.task.step:  # where rounding can change much, a lie can pass for it
                self._ledger.note_unchecked(worker, excused_at)
            back_to.append(self._ledger.last_sound_step(worker, claim.task.step, self._spare_steps()))
            back_to.append(None if mismatch.since is None else mismatch.since - 1)
        known = [step for step in back_to if step is not None]
        return Banned(worker, detail, min(known) if known and self.can_undo else None)

    def _spare_steps(self) -> float:
        """What is left of the steps that may be undone, once each further liar has had the shortest rollback."""
        spent = sum(ban.step - ban.back_to for ban in self.roster.banned.values() if ban.back_to is not None)
        return SHARE_UNDONE * self.last_step - spent - (self.roster.liars_left() - 1) * LEAST_STEPS_UNDONE


def _is_surely_sound(finding: Finding, step: int) -> bool:
    return finding.claim.task.step == step and finding.mismatch is None and not finding.chance_of_collusion
