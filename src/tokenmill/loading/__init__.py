"""From options to a model that is ready to run."""

from tokenmill.loading.load import EngineInfo, LoadedModel, ModelConfig, load_model
from tokenmill.runner.runtime import memory_budget

__all__ = ["EngineInfo", "LoadedModel", "ModelConfig", "load_model", "memory_budget"]
