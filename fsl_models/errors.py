"""The exception types for models that cannot be built."""


class ModelError(Exception):
    """The model cannot be built from its configuration. The message gives the cause and remedy."""


class WeightsUnavailableError(ModelError):
    """A pretrained backbone cannot be downloaded or read."""


def check_fixed_way(head_name: str, fixed_way: int | None, way: int) -> None:
    """Raise ModelError if a model that has outputs for `fixed_way` classes is given another `way`.

    A `fixed_way` of None accepts any.
    """
    if fixed_way not in (None, way):
        raise ModelError(
            f"this {head_name} model classifies exactly {fixed_way} classes at a time, but got "
            f"{way}. Use {fixed_way} classes, train a model with --set eval.way={way}, or choose "
            "a head that works at any way, such as lmpnet."
        )
