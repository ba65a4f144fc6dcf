"""The `archive` command."""

from argparse import Namespace
from dataclasses import replace

from streamer.batch.archive import ArchiveRunner
from streamer.cli.console import show_progress
from streamer.cli.controller import create_options
from streamer.cli.main import print_message
from streamer.core.errors import StreamerError


def run_archive(arguments: Namespace) -> None:
    options = replace(create_options(arguments), one_meeting=False)  # Here it is a list of names.
    runner = ArchiveRunner(
        options, print_message, show_progress, arguments.jobs, arguments.scheduler
    )
    replayed_count, up_to_date_count, failed_count = runner.process_directory(
        arguments.directory, arguments.output, arguments.one_meeting
    )
    summary = f"{replayed_count} meetings were replayed, and {up_to_date_count} were done before"
    if failed_count:
        raise StreamerError(f"{summary}, but {failed_count} failed; fix those, and run this again.")
    print_message(f"{summary}.")
