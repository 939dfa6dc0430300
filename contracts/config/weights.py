"""`[weights]`."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from contracts.config.section import Section


class WeightsConfig(Section):
    transfer: Literal["whole", "patches"] = "whole"
    """With "patches", most steps publish [only the values that changed](inference.md#patches). A LoRA adapter is
    always published whole."""
    whole_interval: PositiveInt = 100
    """The most steps from one whole copy to the next, with "patches"."""

    @model_validator(mode="after")
    def _interval_acts(self) -> Self:
        if self.transfer == "whole" and self.whole_interval != WeightsConfig.model_fields["whole_interval"].default:
            raise ValueError('whole_interval is for transfer = "patches". Set that, or remove it.')
        return self
