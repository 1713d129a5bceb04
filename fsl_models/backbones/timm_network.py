"""Creation of timm networks from a registered name, a Hugging Face repository or a directory."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsl_models.errors import ModelError, WeightsUnavailableError
from fsl_models.plugins import LOCAL_PREFIX, TIMM_PREFIX

# DINOv2 ends its training with a short stage at 518 px, but is trained and evaluated at 224 px.
_DINOV2_INPUT_SIZE = 224
# The last three are the steps of timm's `trunc_normal_` that follow `uniform_`.
_INITIALIZERS = frozenset(["uniform_", "normal_", "kaiming_uniform_", "erfinv_", "mul_", "clamp_"])
_SOURCE_ERRORS = (OSError, RuntimeError, ValueError, KeyError)


@dataclass(frozen=True)
class NetworkSpec:
    """Everything but the weights that rebuilding a timm network needs, without its source."""

    architecture: str
    """A name in timm's registry."""
    arguments: dict[str, Any]
    """Keyword arguments of `timm.create_model`."""
    input_size: int
    """The network's own image height and width."""
    has_fixed_size: bool
    mean: list[float]
    std: list[float]
    """With `mean`, the normalization of pixels in [0, 1]."""

    def to_tensor(self) -> Tensor:
        """Encode as JSON in a uint8 tensor, which a state_dict can hold."""
        return torch.tensor(list(json.dumps(asdict(self)).encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, encoded: Tensor) -> Self:
        """Invert `to_tensor`."""
        return cls(**json.loads(bytes(encoded.tolist())))


def import_timm(name: str) -> Any:
    """Return the timm module, or raise ModelError that says how to install it for `name`."""
    try:
        import timm
    except ImportError as error:
        raise ModelError(
            f"{name} requires timm. Run: pip install 'fewshot-search[pretrained]'"
        ) from error
    return timm


def read_network_spec(name: str) -> NetworkSpec:
    """Describe the network of the backbone `name`. For `hf-hub:`, this downloads config.json.

    Raises:
        ModelError: timm is not installed, or does not know the name.
        WeightsUnavailableError: The repository or directory cannot be read.
    """
    timm, timm_name = import_timm(name), name.removeprefix(TIMM_PREFIX)
    try:
        source, location = timm.models.parse_model_name(timm_name)
        if source is None and not timm.is_model(timm_name):
            raise ModelError(
                f"timm has no model {timm_name!r}. Choose one from `timm.list_pretrained()`."
            )
        architecture, arguments = timm_name, {}
        if source == "hf-hub":
            _, architecture, arguments = timm.models.load_model_config_from_hf(location)
        elif source == "local-dir":
            _, architecture, arguments = timm.models._hub.load_model_config_from_path(location)
        with torch.device("meta"):
            network = timm.create_model(timm_name)
    except ModelError:
        raise
    except _SOURCE_ERRORS as error:
        raise _make_unavailable_error(name, error) from error
    config = network.pretrained_cfg
    if source is None and config.get("tag"):
        # A later release of timm may have another default tag.
        architecture = f"{config['architecture']}.{config['tag']}"
    arguments = {**arguments, "num_classes": 0}
    # Such a transformer interpolates its position embeddings to the size of each input.
    if has_dynamic_size := hasattr(network, "dynamic_img_size"):
        arguments["dynamic_img_size"] = True
    is_dinov2 = has_dynamic_size and "dinov2" in architecture
    return NetworkSpec(
        architecture=architecture,
        arguments=arguments,
        input_size=_DINOV2_INPUT_SIZE if is_dinov2 else config["input_size"][-1],
        has_fixed_size=bool(config.get("fixed_input_size")) and not has_dynamic_size,
        mean=list(config["mean"]),
        std=list(config["std"]),
    )


class _SkipRandomInitialization(TorchFunctionMode):
    """Skips the sampling of parameters, which takes seconds for a large network."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if isinstance(tensor, nn.Parameter) and getattr(func, "__name__", "") in _INITIALIZERS:
            return tensor
        return func(*args, **kwargs)


def create_network(spec: NetworkSpec, *, initializes_weights: bool = True) -> Any:
    """Create a network with random weights, without changing torch's random state.

    Args:
        spec: The network's description.
        initializes_weights: If False, the parameters are undefined until a state_dict is loaded.

    Raises:
        ModelError: timm is not installed, or does not know the architecture.
    """
    timm = import_timm(TIMM_PREFIX + spec.architecture)
    if not timm.is_model(spec.architecture):
        raise ModelError(f"timm {timm.__version__} has no {spec.architecture!r}. Upgrade timm.")
    mode = nullcontext() if initializes_weights else _SkipRandomInitialization()
    with torch.random.fork_rng(devices=[]), mode:
        return timm.create_model(spec.architecture, pretrained=False, **spec.arguments)


def load_pretrained_network(name: str, spec: NetworkSpec) -> Any:
    """Create the network of the backbone `name` with its weights, which may be downloaded.

    Raises:
        WeightsUnavailableError: The weights cannot be downloaded or read.
    """
    timm = import_timm(name)
    try:
        with torch.random.fork_rng(devices=[]):
            return timm.create_model(name.removeprefix(TIMM_PREFIX), True, **spec.arguments)
    except Exception as error:  # The hub client and each file format have their own types.
        raise _make_unavailable_error(name, error) from error


def _make_unavailable_error(name: str, error: Exception) -> WeightsUnavailableError:
    remedy = "Check the name, and that this machine can connect to huggingface.co."
    if LOCAL_PREFIX in name:
        remedy = "The directory needs timm's config.json and model.safetensors."
    reason = str(error).strip().partition("\n")[0].partition(". ")[0]
    return WeightsUnavailableError(f"{name} cannot be loaded ({reason}). {remedy}")
