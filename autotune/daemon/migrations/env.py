from alembic import context

from autotune.daemon.database import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
with context.begin_transaction():
    context.run_migrations()
