"""Print, as JSON, what a release with the key `pretrain.added_key` reads from a stored run.

Run as a script, with the `pipeline.train` arguments of that run.
"""

import json
from pathlib import Path

from pipeline.cli import create_request, create_run_parser
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.run_context import find_default_directory, find_plan_differences
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.schemas.plan import Plan
from pipeline.training.job import get_pretrained_path


def main():
    inputs = resolve_inputs(create_request("train", create_run_parser("train", None).parse_args()))
    plan = Plan.read(Path("stored/plan.json"))
    config = plan.reference_config
    changed_config = config.with_values({"pretrain.added_key": 8})
    observations = {
        "default_directory": str(find_default_directory(inputs)),
        "pretrained_name": get_pretrained_path(Path(), config).name,
        "changed_pretrained_name": get_pretrained_path(Path(), changed_config).name,
        "plan_differences": find_plan_differences(plan, inputs),
        "plan_values": config.to_values(),
        "model_values": read_model_metadata(Path("stored/best")).config.to_values(),
    }
    print(json.dumps(observations))


if __name__ == "__main__":
    main()
