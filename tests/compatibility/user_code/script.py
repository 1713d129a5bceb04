"""A user's script, written against release 0.1.0. It uses only documented names.

Run it in an extracted archive, with the finished search's overrides as a JSON argument. It prints
its results as one JSON object.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import data_prep
import pipeline
from pipeline import load_model, run_search


def raises_error(error_type, function, *arguments):
    try:
        function(*arguments)
    except error_type:
        return True
    return False


query_paths = sorted(Path("images/queries").iterdir())
dataset = data_prep.load("shards/patterns")
train = pickle.loads(pickle.dumps(dataset.split("train")))
rows = np.array([7, 0, 30])
pixels = data_prep.read_image(query_paths[0], dataset.preprocessing)

search = run_search(
    "space.yaml",
    "shards/patterns",
    out="runs/finished-search",
    time="30m",
    pins=json.loads(sys.argv[1]),
    trials=3,
    device="cpu",
    final_seeds=0,
    gpus_per_trial=None,
    cpus_per_trial=1,
)

model = load_model(search.model, device="cpu", precision="fp32")
classifier = model.with_support("images/support")
support = {path.name: sorted(path.iterdir()) for path in sorted(Path("images/support").iterdir())}
classifier.save("bound")
predictions = classifier.predict("images/queries", top_k=2)
inputs = [query_paths[0], query_paths[0].read_bytes(), Image.open(query_paths[0]), pixels]

results = {
    "exact": {
        "image_shape": train.take(rows).shape,
        "image_sums": train.take(rows).sum((1, 2, 3)).tolist(),
        "resized_shape": dataset.resized(14).split("val").take(rows).shape,
        "query_sum": int(pixels.sum()),
        "test_accuracy": search.result["best"]["test"]["accuracy"],
        "report_name": search.report.name,
        "is_classifier": isinstance(classifier, pipeline.Classifier),
        "calibration_is_text": isinstance(classifier.calibration, str),
        "classes": list(classifier.classes),
        "file_names": [Path(prediction.path).name for prediction in predictions],
        "labels": [prediction.label for prediction in predictions],
        "top_labels": [list(prediction.top) for prediction in predictions],
        "streamed_labels": [each.label for each in classifier.stream(query_paths, top_k=1)],
        "raises_user_error": raises_error(pipeline.UserError, load_model, "missing"),
        "raises_data_error": raises_error(data_prep.DataError, data_prep.load, "missing"),
        "run_error_is_exception": issubclass(pipeline.RunError, Exception),
    },
    "probabilities": {
        "predict": [prediction.probability for prediction in predictions],
        "top": [list(prediction.top.values()) for prediction in predictions],
        "input_types": classifier.probabilities(inputs).tolist(),
        "support_mapping": model.with_support(support).probabilities(query_paths).tolist(),
        "saved": load_model("bound", device="cpu").probabilities(query_paths).tolist(),
    },
}
print(json.dumps(results))
