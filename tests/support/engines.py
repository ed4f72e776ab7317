"""A JSON schema whose answers must end, and engines that tests step themselves."""

from blockzoo.generation.generator import GenerationSetup
from blockzoo.generation.request import RequestBuilder
from blockzoo.options.generation import GENERATION_GROUPS, SamplingOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.serving import ServerOptions
from blockzoo.serving.server import serving_engine

SCHEMA = {
    "type": "object",
    "properties": {
        "drink": {"enum": ["tea", "tonic", "latte"]},
        "cups": {"type": "integer", "minimum": 1, "maximum": 99},
        "name": {"type": "string", "pattern": "^[a-zé]{2,5}$"},
    },
    "required": ["drink", "cups", "name"],
    "additionalProperties": False,
}
SPECIAL = {"const": "a<end>b"}  # llguidance forces that token, and then refuses it


def online(model, batch_size=4, prefix_cache=1, **options):
    """A server's engine, and a function that builds its requests."""
    setup = GenerationSetup(model, Keywords(options, *GENERATION_GROUPS))
    sizes = ServerOptions(batch_size=batch_size, prefix_cache=prefix_cache, step_tokens=32)

    def build(prompt, **sampling):
        return RequestBuilder(setup.metadata, SamplingOptions(**sampling)).build(prompt, 0)

    return serving_engine(setup, sizes, max_length=200), build


def finished(engine, *requests):
    jobs = [engine.submit(request) for request in requests]
    while not engine.is_idle:
        engine.step()
    return jobs
