"""Import every project module, and print the process-wide state that changed, as JSON.

Run as a script, in a new process.
"""

import ast
import importlib
import json
import logging
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

PACKAGES = ("data_prep", "fsl_models", "pipeline", "search_spaces")


def import_dependencies(path):
    """Run the file's top-level imports of other libraries, whose side effects are not ours."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module_name = getattr(node, "module", None) or node.names[0].name
            if module_name.partition(".")[0] not in PACKAGES:
                exec(ast.unparse(node), {})


def get_logging_state():
    """Return the settings of each logger that is not at its defaults."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    settings = {
        name: (logger.level, list(logger.handlers), list(logger.filters), logger.propagate)
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger)
    }
    return {name: value for name, value in settings.items() if value != (0, [], [], True)}


def get_process_state():
    return {
        "environment": dict(os.environ),
        "logging": (get_logging_state(), logging.root.manager.disable),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "sys.path": list(sys.path),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "Python RNG": random.getstate(),
        "NumPy RNG": [np.asarray(part).tolist() for part in np.random.get_state()],
        "torch RNG": torch.get_rng_state().tolist(),
        "torch settings": (torch.get_num_threads(), torch.backends.cudnn.deterministic),
    }


def main():
    paths = sorted(path for package in PACKAGES for path in Path(package).rglob("*.py"))
    for path in paths:
        import_dependencies(path)
    # These were set for the libraries above, and would hide an `os.environ.setdefault`.
    for name in list(os.environ):
        if name.startswith(("RAY_", "MLFLOW_", "TUNE_")):
            del os.environ[name]

    changes, previous_state = {}, get_process_state()
    for path in paths:
        module_name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        importlib.import_module(module_name)
        state = get_process_state()
        changes[module_name] = [name for name in state if state[name] != previous_state[name]]
        previous_state = state
    print(json.dumps(changes))


if __name__ == "__main__":
    main()
