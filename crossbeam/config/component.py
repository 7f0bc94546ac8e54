"""The base class of the small frozen config that each component declares beside itself."""

import dataclasses
import operator
from typing import Any, Self

from crossbeam.config.fields import Config

_SETTING_KEY = "setting"
_DEFAULT_CONFIG = Config()  # Shared, since constructing one for each field would slow every import.


def from_setting(name: str) -> Any:
    """Declares a field of a `ComponentConfig` that holds the setting with the dotted `name`.

    The field's default is the setting's default.
    """
    default = operator.attrgetter(name)(_DEFAULT_CONFIG)
    return dataclasses.field(default=default, metadata={_SETTING_KEY: name})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComponentConfig:
    """The settings that one component reads. A subclass validates them in `__post_init__`.

    >>> @dataclasses.dataclass(frozen=True, kw_only=True)
    ... class SamplerConfig(ComponentConfig):
    ...     seed: int = from_setting("seed")
    ...     weights: tuple[float, ...] = from_setting("data.weights")
    >>> SamplerConfig.from_config(Config(seed=7))
    SamplerConfig(seed=7, weights=())
    """

    @classmethod
    def get_setting_names(cls) -> dict[str, str]:
        """Returns the dotted setting name of each field that `from_setting` declared."""
        return {
            field.name: field.metadata[_SETTING_KEY]
            for field in dataclasses.fields(cls)
            if _SETTING_KEY in field.metadata
        }

    @classmethod
    def from_config(cls, config: Config, **other_fields: Any) -> Self:
        """Copies the declared settings out of `config`.

        Args:
            config: The run's config.
            **other_fields: Values of fields that are not settings, such as nested configs.
        """
        values = {
            field_name: operator.attrgetter(setting_name)(config)
            for field_name, setting_name in cls.get_setting_names().items()
        }
        return cls(**(values | other_fields))
