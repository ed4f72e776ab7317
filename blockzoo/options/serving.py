"""Options of `serve`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from blockzoo.options.generation import DEFAULT_PREFIX_CACHE, DraftOptions
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, TemplateOptions, WeightOptions
from blockzoo.options.types import Count, Natural

DEFAULT_MAX_LENGTH = 4096


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. 0.0.0.0 opens the server to the network."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """0 takes a free one."""
    api_key: Annotated[str, Field(min_length=1)] | None = None
    """Clients must send this as a bearer token. Default: the variable BLOCKZOO_API_KEY, or else none."""
    allowed_hosts: list[Annotated[str, Field(min_length=1)]] | None = None
    """Names that clients may use for the server, besides localhost. Without a key, loopback answers to no other."""
    allowed_origins: list[Annotated[str, Field(pattern=r"^(\*|[\w+.-]+://[^/]+/?)$")]] | None = None
    """Web pages that may use the server, such as http://localhost:3000. Default: none."""
    served_model_name: Annotated[str, Field(min_length=1)] | None = None
    """The name that clients ask for. Default: --model."""
    batch_size: Count = 8
    """Answers decoded together."""
    max_queue: Natural = 256
    """Answers that may wait for a row. A request beyond that gets status 429."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a prompt with its answer. Default: 4,096, or the model's context."""
    kv_cache: Count | None = None
    """The most megabytes for the KV cache. When it is full, requests wait. Default: half of the free memory."""
    prefix_cache: Natural = DEFAULT_PREFIX_CACHE
    """Megabytes of it that may keep the text of finished requests. 0 switches the reuse of prefixes off."""
    step_tokens: Count | None = None
    """The budget of tokens for a step. It bounds how long prompts delay answers. Default: 256 on a CPU, else 2048."""
    shutdown_timeout: Natural = 30
    """Seconds that running answers get to finish after SIGTERM or Ctrl-C."""


SERVING_GROUPS = (
    HubOptions,
    TemplateOptions,
    ServerOptions,
    DiffusionOptions,
    DraftOptions,
    WeightOptions,
    MeshOptions,
)
