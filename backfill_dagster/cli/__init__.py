"""The `backfill` command. Dagster is imported only once a command needs the definitions."""

import click

from backfill_dagster.cli import deployment, failed_rows, launches, runs, scaffold, workspace


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("-m", "--module", metavar="MODULE", help="The definitions. Default: as in workspace.yaml.")
@click.option("--traceback", is_flag=True, help="Show the lines of code that an error passed through.")
@click.version_option(package_name="backfill-dagster")
def main(module: str | None, traceback: bool) -> None:
    """Change millions of rows in a live database, as a Dagster job that survives kill -9.

    Start with `backfill init`. The exit code is 0 when all went well, 1 when not, and 2 for bad usage.
    """
    click.get_current_context().with_resource(workspace.env_file())


for commands in (scaffold, launches, runs, failed_rows, deployment):
    for command in vars(commands).values():
        if isinstance(command, click.Command):
            main.add_command(command)
