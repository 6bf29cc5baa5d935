"""All of the server's state and its rules, behind an asyncio interface that knows nothing of HTTP."""

from tinsmith.engine.core import Engine
from tinsmith.engine.settings import EngineSettings

__all__ = ["Engine", "EngineSettings"]
