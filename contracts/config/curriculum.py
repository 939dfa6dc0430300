"""`[orchestrator.curriculum]`."""

from typing import Any, Self

from pydantic import Field, model_validator

from contracts.config.section import Section

FIXED = "fixed"
_BUILT_IN = {"mix": "progress", "difficulty": "frontier"}
SHARE_LIMITS = {"share_floor", "share_ceiling"}


class CurriculumConfig(Section):
    mix: str = Field(default="progress", examples=["progress", FIXED])
    """With "progress", shares move to the environments whose rewards are rising. "fixed" keeps the configured weights.
    "module:function" names [a rule of your own](curriculum.md#a-rule-of-your-own)."""
    mix_args: dict[str, Any] = {}
    """Keyword arguments of your own `mix`."""
    share_floor: float = Field(default=0.25, gt=0, le=1)
    """No environment's share falls below this multiple of the one that its `weight` gives it."""
    share_ceiling: float = Field(default=4, ge=1)
    """No environment's share rises above this multiple of the one that its `weight` gives it."""
    difficulty: str = Field(default="frontier", examples=["frontier", FIXED])
    """With "frontier", each environment mostly draws the levels or examples that still teach. "fixed" draws all alike.
    "module:function" names a rule of your own for the levels."""
    difficulty_args: dict[str, Any] = {}
    """Keyword arguments of your own `difficulty`."""

    def rule(self, key: str) -> tuple[str, dict[str, Any]]:
        """The name and the arguments of "mix" or "difficulty"."""
        return (self.mix, self.mix_args) if key == "mix" else (self.difficulty, self.difficulty_args)

    @model_validator(mode="after")
    def _every_key_acts(self) -> Self:
        for key, built_in in _BUILT_IN.items():
            rule, args = self.rule(key)
            if rule not in (built_in, FIXED) and ":" not in rule:
                raise ValueError(f'{key} is "{rule}". Set it to "{built_in}", "{FIXED}" or "module:function".')
            if rule in (built_in, FIXED) and args:
                raise ValueError(f'{key}_args is for a rule of your own, and {key} is "{rule}". Remove one of them.')
        if self.mix == FIXED == self.difficulty:
            raise ValueError("with mix and difficulty both fixed, nothing adapts. Change one, or remove the table.")
        for key in sorted(SHARE_LIMITS) if self.mix == FIXED else ():
            if getattr(self, key) != CurriculumConfig.model_fields[key].default:
                raise ValueError(f'{key} limits an adaptive mix, and mix is "{FIXED}". Remove one of them.')
        return self
