"""From options to a model that is ready to run: plan.py, and then load.py."""

from tokenmill.loading.budget import memory_budget
from tokenmill.loading.load import load_model
from tokenmill.loading.model import EngineInfo, LoadedModel, ModelConfig

__all__ = ["EngineInfo", "LoadedModel", "ModelConfig", "load_model", "memory_budget"]
