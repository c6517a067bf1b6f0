"""Jobs that outlive any process. The database's own constraints keep two daemons apart."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import sessionmaker

from autotune.daemon.database import Job
from autotune.host.owner import is_known_dead

LEASE_S = 180  # after which a silent daemon's job is anyone's
_UNFINISHED = Job.state.in_(("queued", "running"))


class Queue:
    def __init__(self, engine: sa.Engine) -> None:
        self._sessions = sessionmaker(engine, expire_on_commit=False)

    def submit(self, job: Job) -> bool:
        """False if its occasion has a job already."""
        job.changed_at = time.time()
        try:
            with self._sessions.begin() as session:
                session.add(job)
        except IntegrityError:
            return False
        return True

    def jobs(self, *conditions: Any, most: int | None = None) -> Sequence[Job]:
        """The latest first."""
        with self._sessions() as session:
            query = sa.select(Job).where(*conditions).order_by(Job.id.desc()).limit(most)
            return session.scalars(query).all()

    def latest(self, *conditions: Any) -> Job | None:
        return next(iter(self.jobs(*conditions, most=1)), None)

    def unfinished(self, *conditions: Any) -> Sequence[Job]:
        return self.jobs(_UNFINISHED, *conditions)

    def latest_of_each(self, *conditions: Any) -> Sequence[Job]:
        """For each name and kind."""
        last = sa.select(sa.func.max(Job.id)).where(*conditions).group_by(Job.name, Job.kind)
        return self.jobs(Job.id.in_(last))

    def counts(self) -> dict[str, int]:
        with self._sessions() as session:
            counted = session.execute(sa.select(Job.state, sa.func.count()).group_by(Job.state))
            return dict(counted.tuples().all())

    def claim(self, owner: str) -> Job | None:
        """The oldest job that is due, of a model that has none running."""
        now = time.time()
        jobs = self.jobs((Job.state == "queued") | Job.owner.is_not(None))
        for job in jobs:
            if job.owner and (is_known_dead(job.owner) or now > job.changed_at + LEASE_S):
                self.release(job, Job.changed_at == job.changed_at)
        for job in reversed(jobs):
            if job.state == "queued" and job.due_at <= now:
                unchanged = Job.state == "queued", Job.failures == job.failures
                if self._update(job, *unchanged, state="running", owner=owner):
                    return job
        return None

    def keep(self, job: Job) -> bool:
        """False if it was cancelled, or has passed to another daemon."""
        return self._update(job, Job.owner == job.owner, Job.state == "running")

    def release(self, job: Job, *conditions: Any, state: str = "queued", **values: Any) -> None:
        """Its process has ended. A job that was cancelled stays so."""
        after = sa.case((Job.state == "running", state), else_=Job.state)
        self._update(job, Job.owner == job.owner, *conditions, state=after, owner=None, **values)

    def cancel(self, job: Job, cause: str) -> bool:
        undone = Job.state.in_(("queued", "running", "parked"))
        return self._update(job, undone, state="cancelled", cause=cause)

    def _update(self, job: Job, *conditions: Any, **values: Any) -> bool:
        change = sa.update(Job).where(Job.id == job.id, *conditions)
        try:
            with self._sessions.begin() as session:
                changed = change.values(changed_at=time.time(), **values).returning(
                    Job.state, Job.owner
                )
                if (now := session.execute(changed).first()) is None:
                    return False
        except IntegrityError:
            return False
        job.state, job.owner = now
        return True
