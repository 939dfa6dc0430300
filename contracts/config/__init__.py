"""The one config that drives every process."""

from contracts.config.load import load_config, parse_config_arguments
from contracts.config.run import Config

__all__ = ["Config", "load_config", "parse_config_arguments"]
