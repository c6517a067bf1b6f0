"""The queue's table, in SQLite or PostgreSQL."""

import os
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

from autotune.errors import InputError, as_input_error, require_extra
from autotune.state import State

URL_VARIABLE = "AUTOTUNE_DATABASE_URL"
VERSION_TABLE = "autotune_schema"
REVISION = "1"
WAIT_S = 10
_MIGRATION_LOCK = 0x6175746F  # any number that other users of the database do not take

JobState = Literal["queued", "running", "done", "parked", "cancelled"]


class Table(MappedAsDataclass, DeclarativeBase):
    pass


class Job(Table):
    __tablename__ = "autotune_jobs"
    __table_args__ = (
        sa.Index("autotune_one_an_occasion", "name", "occasion", unique=True),
        sa.Index("autotune_by_state", "state"),
        sa.Index(
            "autotune_one_at_a_time",
            "name",
            unique=True,
            sqlite_where=sa.text("owner IS NOT NULL"),
            postgresql_where=sa.text("owner IS NOT NULL"),
        ),
    )

    id: Mapped[int] = mapped_column(primary_key=True, init=False)
    name: Mapped[str]
    kind: Mapped[Literal["search", "check"]] = mapped_column(sa.String)
    config: Mapped[dict[str, Any]] = mapped_column(sa.JSON)
    budget_s: Mapped[float] = mapped_column(sa.Double)
    reason: Mapped[str]
    origin: Mapped[str | None] = mapped_column(default=None)  # the watched source's version
    occasion: Mapped[str | None] = mapped_column(default=None)  # which starts at most one job
    state: Mapped[JobState] = mapped_column(sa.String, default="queued")
    failures: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[float] = mapped_column(sa.Double, default=0.0)
    owner: Mapped[str | None] = mapped_column(default=None)  # until its process has ended
    changed_at: Mapped[float] = mapped_column(sa.Double, default=0.0)  # or last heard of
    cause: Mapped[str | None] = mapped_column(default=None)  # of the last failure
    outcome: Mapped[dict[str, Any] | None] = mapped_column(sa.JSON, default=None)


def exists(state: State) -> bool:
    return bool(os.environ.get(URL_VARIABLE)) or state.jobs_database.exists()


def connect(state: State) -> sa.Engine:
    """Brings its schema up to date."""
    given = os.environ.get(URL_VARIABLE) or f"sqlite:///{state.jobs_database}"
    with as_input_error("Could not open the queue's database"):
        url = sa.make_url(given)
        if url.get_backend_name() not in ("sqlite", "postgresql"):
            raise InputError(f"{URL_VARIABLE} must start with postgresql:// or sqlite:///.")
        waits = {"timeout": WAIT_S}
        if url.get_backend_name() == "postgresql":
            require_extra("postgres", "psycopg", needer="PostgreSQL")
            url = url.set(drivername="postgresql+psycopg")
            waits = {"connect_timeout": WAIT_S, "tcp_user_timeout": 1000 * WAIT_S}
        engine = sa.create_engine(url, connect_args=waits, pool_pre_ping=True)
        _migrate(engine)
    return engine


def _migrate(engine: sa.Engine) -> None:
    with engine.begin() as connection:
        # Daemons that start together take turns.
        is_sqlite = engine.name == "sqlite"
        turn = (
            "BEGIN IMMEDIATE" if is_sqlite else f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
        )
        connection.exec_driver_sql(turn)
        found = "0"
        if sa.inspect(connection).has_table(VERSION_TABLE):
            found = connection.exec_driver_sql(f"SELECT * FROM {VERSION_TABLE}").scalar_one()
        if int(found) > int(REVISION):
            raise InputError(f"The queue has format {found}, from a newer autotune. Upgrade.")
        if found != REVISION:
            from alembic import command, config

            settings = config.Config(attributes={"connection": connection})
            folder = str(Path(__file__).with_name("migrations"))
            settings.set_main_option("script_location", folder.replace("%", "%%"))
            command.upgrade(settings, REVISION)
