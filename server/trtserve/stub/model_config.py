"""`ModelConfig`: what a model's `auto_complete_config` is given. It can add, but not contradict."""

from __future__ import annotations

import json
from typing import Any

_REQUIRED = ("name", "data_type", "dims")
_OPTIONAL = {"input": ("optional",), "output": ()}


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(
                f"its config has a max_batch_size of {given}, and auto_complete_config allows "
                f"only {max_batch_size}"
            )
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        if unknown := set(transaction_policy_dict) - {"decoupled"}:
            raise ValueError(f"the transaction policy has {min(unknown)!r}, expected 'decoupled'")
        policy = self._config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise ValueError(
                    f"its config has {key}: {policy[key]}, and auto_complete_config gives {value}"
                )

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output)

    def _add(self, role: str, tensor: dict[str, Any]) -> None:
        lead, known = f"{role} {tensor.get('name', '')!r}", (*_REQUIRED, *_OPTIONAL[role])
        if unknown := [key for key in tensor if key not in known]:
            raise ValueError(f"{lead} has {unknown[0]!r}, expected only {', '.join(known)}")
        if missing := [key for key in _REQUIRED if key not in tensor]:
            raise ValueError(f"{lead} is missing {missing[0]!r}")
        tensor = {**tensor, "dims": [int(size) for size in tensor["dims"]]}
        listed = next((x for x in self._config[role] if x["name"] == tensor["name"]), None)
        if listed is None:
            self._config[role].append(tensor)
            return
        for key, value in tensor.items():
            if listed.get(key, value) not in (value, "TYPE_INVALID", []):
                raise ValueError(
                    f"{lead} has the {key} {listed[key]} in its config, and a conflicting "
                    f"{value} in auto_complete_config"
                )
        listed.update(tensor)
