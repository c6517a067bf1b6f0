from autotune.cli.app import app

app(prog_name="autotune")
