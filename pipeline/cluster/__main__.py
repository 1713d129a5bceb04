"""Manage the searches that `python -m pipeline.search --cluster FILE` started on a cluster."""

import argparse
from pathlib import Path

from data_prep.logging_setup import add_verbosity_arguments
from pipeline.cli import make_integer_parser, run_command
from pipeline.cluster.config_file import read_cluster_file
from pipeline.cluster.fetch import fetch_results, format_fetch_summary
from pipeline.cluster.ssh import find_head
from pipeline.cluster.tunnel import tunnel_mlflow_ui


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pipeline.cluster", description=__doc__)
    add_verbosity_arguments(parser)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, description: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.add_argument("file", type=Path, metavar="FILE", help="the file used for `ray up`")
        add_verbosity_arguments(subparser)
        return subparser

    add_command("status", "list the searches that --cluster started")
    ui_parser = add_command("ui", "serve the head's MLflow UI through an SSH tunnel, until Ctrl-C")
    ui_parser.add_argument(
        "--port",
        type=make_integer_parser(1, 65535),
        default=5000,
        help="the port on both this machine and the head (default: 5000)",
    )
    fetch_parser = add_command("fetch", "download the head's runs and MLflow store")
    fetch_parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new directory (default: runs/CLUSTER-TIME)"
    )
    stop_parser = add_command("stop", "stop a search; repeat its original command to resume it")
    stop_parser.add_argument(
        "job_ids", nargs="*", metavar="SEARCH", help="an ID from `status`, if several are running"
    )
    return parser


def main() -> None:
    arguments = _create_parser().parse_args()
    cluster_file = read_cluster_file(arguments.file)
    match arguments.command:
        case "status":
            print(find_head(cluster_file).run_agent_command("status"), end="")
        case "ui":
            tunnel_mlflow_ui(cluster_file, arguments.port)
        case "fetch":
            print(format_fetch_summary(fetch_results(cluster_file, arguments.out)))
        case "stop":
            find_head(cluster_file).run_agent_command("stop", *arguments.job_ids)


if __name__ == "__main__":
    run_command(main)
