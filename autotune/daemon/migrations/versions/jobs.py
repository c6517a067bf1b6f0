"""The jobs."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "autotune_jobs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("config", sa.JSON, nullable=False),
        sa.Column("budget_s", sa.Double, nullable=False),
        sa.Column("reason", sa.String, nullable=False),
        sa.Column("origin", sa.String),
        sa.Column("occasion", sa.String),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("owner", sa.String),
        sa.Column("changed_at", sa.Double, nullable=False),
        sa.Column("cause", sa.String),
        sa.Column("outcome", sa.JSON),
    )
    op.create_index("autotune_one_an_occasion", "autotune_jobs", ["name", "occasion"], unique=True)
    op.create_index("autotune_by_state", "autotune_jobs", ["state"])
    held = sa.text("owner IS NOT NULL")
    op.create_index(
        "autotune_one_at_a_time",
        "autotune_jobs",
        ["name"],
        unique=True,
        sqlite_where=held,
        postgresql_where=held,
    )
