"""Every option, defined once. Flags, GLMCHAT_<NAME> and config.toml all come from these fields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class ModelOptions:
    """Fixed when a model is loaded."""

    model: str = "starter"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = None
    cpu_assist: Literal["auto", "off"] = "auto"
    vram: int | None = None  # bytes
    ram: int | None = None
    vram_slots: int | None = None
    ram_slots: int | None = None
    dense: Literal["keep", "int8", "int4"] | None = None  # None: int8, or keep under exact
    exact: bool = False
    max_seq: int | None = None
    chat_template: Path | None = None


@dataclass(frozen=True)
class ReplyOptions:
    """May differ from one reply to the next. None takes the model's own default."""

    no_think: bool = False
    effort: str | None = None
    think_budget: int | None = None
    system: str | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    rep_penalty: float = 1.0
    degen_window: int = 0
    draft: str = "auto"
    draft_depth: int | None = None
    grammar: Path | None = None
    json_schema: Path | None = None


@dataclass(frozen=True)
class ClientOptions:
    """Where conversations are kept and who answers them."""

    sessions_dir: Path | None = None
    kv_budget: int | None = None  # bytes of saved KV
    connect: str | None = None
    api_key: str | None = None
