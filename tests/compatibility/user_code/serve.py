"""Import the packages in argv[2:], load the MLflow model in argv[1], and print its predictions.

MLflow puts the model's own code/ first on sys.path, but packages that are already imported stay.
"""

import sys
from importlib import import_module
from pathlib import Path

import mlflow.pyfunc
import pandas as pd

for package_name in sys.argv[2:]:
    import_module(package_name)

images = [path.read_bytes() for path in sorted(Path("images/queries").iterdir())]
model = mlflow.pyfunc.load_model(sys.argv[1])
print(model.predict(pd.DataFrame({"image": images}), params={"top_k": 2}).to_json(orient="records"))
